#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("box_iou_rotated");
