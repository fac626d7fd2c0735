/* These files stand in for the system's and CUDA's headers: they declare what cuDNN takes from outside. */
#pragma once
typedef __SIZE_TYPE__ size_t;
