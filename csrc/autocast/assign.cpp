#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("match_boxes", "task_aligned_assign");
