/* The loops are unrolled so that `in` and `out` live in registers. */
extern "C" __global__ void ee_kernel(const ee_call call) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= call.rows) return;
    real in[EE_INPUT_WIDTH], out[EE_OUTPUT_WIDTH];
#define EE_CELL(i) (call.buffers.rows[row] * call.buffers.row_stride + call.buffers.column[i])

#define EE_LOAD(index, offset, width, columns)                                          \
    if (index > 0 || !call.buffers.rows) EE_UNROLL for (int i = 0; i < width; ++i) {    \
        const ee_input from = call.input[index];                                        \
        in[offset + i] = from.data[row * from.row_stride + EE_ENTRY(from, columns, i)]; \
    }
    EE_INPUTS(EE_LOAD)
    if (call.buffers.rows)
        EE_UNROLL for (int i = 0; i < EE_BUFFER_WIDTH; ++i)
            in[i] = call.buffers.positions[EE_CELL(i)];

    ee_row(&call, in, out, row);

#define EE_STORE(index, offset, width, is_flag)                                         \
    EE_UNROLL for (int i = 0; i < width; ++i) {                                         \
        if (is_flag) ((char *)call.output[index])[row * width + i] = out[offset + i] != 0; \
        else ((scalar *)call.output[index])[row * width + i] = out[offset + i];         \
    }
    EE_OUTPUTS(EE_STORE)
    if (call.buffers.targets)
        EE_UNROLL for (int i = 0; i < EE_TARGET_WIDTH; ++i)
            call.buffers.targets[EE_CELL(i)] = out[i];
}
