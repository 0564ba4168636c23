#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("roi_align", "roi_align_rotated", "multiscale_roi_align", "ps_roi_align", "ps_roi_pool", "roi_pool");
