#pragma once

// Marks what the library exports; every other symbol is hidden.
#if defined(_WIN32)
#define MYLIB_API
#else
#define MYLIB_API __attribute__((visibility("default")))
#endif
