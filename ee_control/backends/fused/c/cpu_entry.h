#include <pthread.h>

#define EE_ROWS_PER_CLAIM 256 /* A multiple of every lane count. */
#define EE_MOST_THREADS 256

/* A short last tile repeats its first row. Every row thus runs the same instructions, and its
   result does not depend on the batch around it. */
static void ee_tile(const ee_call *call, long long first) {
    union { real vector[EE_INPUT_WIDTH]; scalar lane[EE_INPUT_WIDTH][EE_LANES]; } in;
    union { real vector[EE_OUTPUT_WIDTH]; scalar lane[EE_OUTPUT_WIDTH][EE_LANES]; } out;
    const int rows = call->rows - first < EE_LANES ? (int)(call->rows - first) : EE_LANES;

#define EE_LOAD(index, offset, width)                                                   \
    for (int lane = 0; lane < rows; ++lane) {                                           \
        const ee_input from = call->input[index];                                       \
        const scalar *row = from.data + (first + lane) * from.row_stride;               \
        _Pragma("GCC unroll 16") for (int i = 0; i < width; ++i)                        \
            in.lane[offset + i][lane] = row[i * from.column_stride];                    \
    }
    EE_INPUTS(EE_LOAD)
    for (int lane = rows; lane < EE_LANES; ++lane)
        for (int i = 0; i < EE_INPUT_WIDTH; ++i) in.lane[i][lane] = in.lane[i][0];

    ee_row(call->parameter, in.vector, out.vector);

#define EE_STORE(index, offset, width, type)                                            \
    for (int lane = 0; lane < rows; ++lane) {                                           \
        type *to = (type *)call->output[index] + (first + lane) * width;                \
        _Pragma("GCC unroll 16") for (int i = 0; i < width; ++i)                        \
            to[i] = (type)out.lane[offset + i][lane];                                   \
    }
    EE_OUTPUTS(EE_STORE)
}

typedef struct {
    ee_call call;
    long long next_row;
} ee_job;

/* Threads claim rows as they go, because rows differ in how many iterations they take. */
static void *ee_work(void *shared) {
    ee_job *job = (ee_job *)shared;
    for (;;) {
        long long row = __atomic_fetch_add(&job->next_row, EE_ROWS_PER_CLAIM, __ATOMIC_RELAXED);
        const long long end = row + EE_ROWS_PER_CLAIM;
        if (row >= job->call.rows) return 0;
        for (; row < end && row < job->call.rows; row += EE_LANES) ee_tile(&job->call, row);
    }
}

/* Threads live for one call. A pool, OpenMP's included, would not survive a fork. If a thread
   cannot start, the others take its rows. */
void ee_kernel(const void *packed_call, int threads) {
    ee_job job;
    pthread_t helpers[EE_MOST_THREADS];
    int started = 0;
    __builtin_memcpy(&job.call, packed_call, sizeof job.call);
    job.next_row = 0;
    while (started < threads - 1 && started < EE_MOST_THREADS &&
           pthread_create(&helpers[started], 0, ee_work, &job) == 0)
        ++started;
    ee_work(&job);
    while (started > 0) pthread_join(helpers[--started], 0);
}
