#pragma once
#include <stddef.h>
#include <library_types.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUgraph_st *cudaGraph_t;
