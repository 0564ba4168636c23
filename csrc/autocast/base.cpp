#include "autocast/keep_dtypes.h"

MYLIB_KEEP_DTYPES("new_empty_tensor");
