#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("masks_to_boxes", "mask_iou", "mask_nms", "connected_components", "_encode_rle", "_decode_rle",
                  "_masks_to_polygons", "_decode_polygons");
