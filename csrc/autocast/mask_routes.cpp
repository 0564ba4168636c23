#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("resize_masks", "assemble_masks", "mask_stability", "resize_argmax", "paste_masks",
                  "assembled_mask_loss");
