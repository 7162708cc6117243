/* The loops are unrolled so that `in` and `out` live in registers. */
extern "C" __global__ void ee_kernel(const ee_call call) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= call.rows) return;
    real in[EE_INPUT_WIDTH], out[EE_OUTPUT_WIDTH];

#define EE_LOAD(index, offset, width)                                                   \
    _Pragma("unroll") for (int i = 0; i < width; ++i) {                                 \
        const ee_input from = call.input[index];                                        \
        in[offset + i] = from.data[row * from.row_stride + i * from.column_stride];     \
    }
    EE_INPUTS(EE_LOAD)

    ee_row(call.parameter, in, out);

#define EE_STORE(index, offset, width, type)                                            \
    _Pragma("unroll") for (int i = 0; i < width; ++i)                                   \
        ((type *)call.output[index])[row * width + i] = (type)out[offset + i];
    EE_OUTPUTS(EE_STORE)
}
