#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou", "box_iou_rotated",
                  "box_probiou", "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss",
                  "box_iou_rotated_loss", "sigmoid_focal_loss", "_broadcast_focal_loss");
