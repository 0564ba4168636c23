#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("reduce_min", "reduce_max");
