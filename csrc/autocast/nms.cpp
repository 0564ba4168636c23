#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("nms", "batched_nms", "multiclass_nms", "fast_nms", "soft_nms", "nms_rotated", "nms_groups",
                  "fuse_boxes", "_offset_nms");
