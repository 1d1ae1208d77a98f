// The slowest headers that most of the compiler includes, precompiled once.
#pragma once

#include "dialects/kernel/Kernel.h"
#include "dialects/onnx/Onnx.h"
