// A case exits with 3 if CUDA does not behave as it would without memcheck.
#pragma once
#include <cstdio>
#include <cstdlib>

#include "cases.h"

#define REQUIRE(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(3)
