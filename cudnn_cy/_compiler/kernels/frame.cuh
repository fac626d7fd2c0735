// The entry of a generated kernel. One launch runs up to JOBS independent jobs of the same body, each on its own blocks.

struct alignas(8) Numbers { NUMBERS };

struct Arguments {
    char* data[JOBS][ARRAYS];
    Numbers numbers[JOBS];
    unsigned starts[JOBS];  // the first block of each job
};

#if __CUDA_ARCH__ < 700
#define __grid_constant__
#endif

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const __grid_constant__ Arguments arguments) {
    int job = 0;
    UNROLLED for (int half = JOBS / 2; half; half /= 2) job += blockIdx.x >= arguments.starts[job + half] ? half : 0;
    unsigned block = JOBS > 1 ? blockIdx.x - arguments.starts[job] : blockIdx.x;
    char* const* const data = arguments.data[job];
    const Numbers& p = arguments.numbers[job];
// BODY
}
