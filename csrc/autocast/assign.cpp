#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("linear_assignment", "detr_matching_cost", "detr_losses", "match_boxes", "task_aligned_assign",
                  "dynamic_k_assign", "anchor_class_loss", "anchor_box_loss", "anchor_distribution_loss",
                  "anchor_mask_loss");
