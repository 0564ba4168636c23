#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("ms_deform_attn", "point_sample");
