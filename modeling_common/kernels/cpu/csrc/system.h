// Included before an instruction set is switched on, so that no shared inline function is compiled for it.
#pragma once
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "launch.h"
#include "team.h"

#include "copies.h"
