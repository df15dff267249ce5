#pragma once
// The earlier name of io/safetensors.h.

#include <fusel/io/safetensors.h>
