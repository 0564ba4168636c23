#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("linear_assignment", "detr_matching_cost", "detr_losses", "match_boxes", "task_aligned_assign");
