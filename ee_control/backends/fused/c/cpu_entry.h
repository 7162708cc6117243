#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#define EE_ROWS_PER_CLAIM 256 /* A multiple of every lane count. */
#define EE_MOST_THREADS 256

typedef scalar ee_lanes[EE_LANES];
typedef scalar ee_four __attribute__((vector_size(4 * sizeof(scalar)), aligned(1), may_alias));

/* Turns four runs of four numbers into four runs across them. */
#define EE_TRANSPOSE(FROM, TO)                                                          \
    {                                                                                   \
        const ee_four a = *(const ee_four *)FROM(0), b = *(const ee_four *)FROM(1);     \
        const ee_four c = *(const ee_four *)FROM(2), d = *(const ee_four *)FROM(3);     \
        const ee_four e = EE_PICK(a, b, 0, 4, 1, 5), f = EE_PICK(a, b, 2, 6, 3, 7);     \
        const ee_four g = EE_PICK(c, d, 0, 4, 1, 5), h = EE_PICK(c, d, 2, 6, 3, 7);     \
        *(ee_four *)TO(0) = EE_PICK(e, g, 0, 1, 4, 5);                                  \
        *(ee_four *)TO(1) = EE_PICK(e, g, 2, 3, 6, 7);                                  \
        *(ee_four *)TO(2) = EE_PICK(f, h, 0, 1, 4, 5);                                  \
        *(ee_four *)TO(3) = EE_PICK(f, h, 2, 3, 6, 7);                                  \
    }
#ifdef __clang__
#define EE_PICK __builtin_shufflevector
#else
typedef __typeof__((bits){0}[0]) ee_picks __attribute__((vector_size(sizeof(ee_four))));
#define EE_PICK(a, b, ...) __builtin_shuffle(a, b, (ee_picks){__VA_ARGS__})
#endif

/* A whole tile moves in blocks of four by four. The last block of a row overlaps the one before. */
#define EE_IN_BLOCKS(rows, width) (!EE_DOUBLE && rows == EE_LANES && width >= 4)
#define EE_EACH_BLOCK(width)                                                            \
    for (int lane = 0; lane < EE_LANES; lane += 4)                                      \
        EE_UNROLL for (int next = 0; next < width; next += 4)
#define EE_COLUMN(width) (next + 4 <= width ? next : width - 4)
#define EE_IN_ROW(k) (data + (lane + k) * row_stride + EE_COLUMN(width))
#define EE_IN_LANES(k) (lanes[EE_COLUMN(width) + k] + lane)

/* A short last tile repeats its first row. Every row thus runs the same instructions, and its
   result does not depend on the batch around it. */
EE_INLINE void ee_load(
    ee_lanes *lanes, int width, int columns, ee_input from, long long first, int rows
) {
    const long long row_stride = from.row_stride;
    const scalar *data = from.data + first * row_stride;
    const int is_dense = from.column_stride == 1 && (columns == width || from.outer_stride == columns);
    if (EE_IN_BLOCKS(rows, width) && is_dense)
        EE_EACH_BLOCK(width) EE_TRANSPOSE(EE_IN_ROW, EE_IN_LANES)
    else
        for (int lane = 0; lane < EE_LANES; ++lane)
            EE_UNROLL for (int i = 0; i < width; ++i)
                lanes[i][lane] = data[(lane < rows) * lane * row_stride + EE_ENTRY(from, columns, i)];
}

EE_INLINE void ee_store(ee_lanes *lanes, int width, void *to, long long first, int rows) {
    const long long row_stride = width;
    scalar *data = (scalar *)to + first * row_stride;
    if (EE_IN_BLOCKS(rows, width))
        EE_EACH_BLOCK(width) EE_TRANSPOSE(EE_IN_LANES, EE_IN_ROW)
    else
        for (int lane = 0; lane < rows; ++lane)
            for (int i = 0; i < width; ++i) data[lane * width + i] = lanes[i][lane];
}

typedef union { real vector[EE_INPUT_WIDTH]; ee_lanes lanes[EE_INPUT_WIDTH]; } ee_inputs;
#define EE_ROWS_OF_TILE (call->rows - first < EE_LANES ? (int)(call->rows - first) : EE_LANES)

static void ee_read(const ee_call *call, long long first, ee_inputs *in) {
    const int rows = EE_ROWS_OF_TILE;
    const ee_buffers *buffers = &call->buffers;

#define EE_LOAD(index, offset, width, columns)                                          \
    if (index > 0 || !buffers->rows)                                                    \
        ee_load(in->lanes + offset, width, columns, call->input[index], first, rows);
    EE_INPUTS(EE_LOAD)
    for (int lane = 0; buffers->rows && lane < EE_LANES; ++lane) {
        const long long row = buffers->rows[first + (lane < rows) * lane] * buffers->row_stride;
        for (int i = 0; i < EE_BUFFER_WIDTH; ++i)
            in->lanes[i][lane] = buffers->positions[row + buffers->column[i]];
    }
}

/* A row that is set aside gets an unfinished result first, which its resumed tile overwrites. */
__attribute__((noinline)) static void ee_compute(
    const ee_call *call, ee_tile *tile, const ee_inputs *in
) {
    union { real vector[EE_OUTPUT_WIDTH]; ee_lanes lanes[EE_OUTPUT_WIDTH]; } out;
    const int rows = tile->rows, is_resumed = EE_SAVED_WIDTH && tile->passes;
    const ee_buffers *buffers = &call->buffers;
    ee_row(call, in->vector, out.vector, tile);

#define EE_STORE(index, offset, width, is_flag)                                         \
    if (!is_flag && !is_resumed)                                                        \
        ee_store(out.lanes + offset, width, call->output[index], tile->first, rows);    \
    else                                                                                \
        for (int lane = 0; lane < rows; ++lane) {                                       \
            const long long at = ee_row_of(tile, lane) * width;                         \
            for (int i = 0; i < width; ++i) {                                           \
                const scalar value = out.lanes[offset + i][lane];                       \
                if (is_flag) ((char *)call->output[index])[at + i] = value != 0;        \
                else ((scalar *)call->output[index])[at + i] = value;                   \
            }                                                                           \
        }
    EE_OUTPUTS(EE_STORE)
    for (int lane = 0; buffers->targets && lane < rows; ++lane) {
        const long long row = buffers->rows[ee_row_of(tile, lane)] * buffers->row_stride;
        for (int i = 0; i < EE_TARGET_WIDTH; ++i)
            buffers->targets[row + buffers->column[i]] = out.lanes[i][lane];
    }
}

/* Goes on with each queue that has a full tile, and with what the one `to_empty` has. That leaves
   all of them with less than a tile. */
static void ee_resume(const ee_call *call, ee_tile *tile, int to_empty) {
    for (int level = 0; EE_SAVED_WIDTH && tile->queues && level < EE_QUEUES; ++level)
        if (tile->queues[level].count >= (level == to_empty ? 1 : EE_LANES)) {
            ee_dequeue(tile, level);
            ee_compute(call, tile, 0);
        }
}

typedef struct {
    ee_call call;
    long long next_row;
} ee_job;

/* Threads claim rows as they go, because rows differ in how many iterations they take. */
static void *ee_work(void *shared) {
    ee_job *job = (ee_job *)shared;
    const ee_call *call = &job->call;
    ee_tile tile;
    tile.may_queue = call->rows > 2 * EE_LANES;
    tile.queues = 0;
    for (;;) {
        long long row = __atomic_fetch_add(&job->next_row, EE_ROWS_PER_CLAIM, __ATOMIC_RELAXED);
        const long long left = call->rows - row;
        if (left <= 0) break;
        const int tiles = ((left < EE_ROWS_PER_CLAIM ? left : EE_ROWS_PER_CLAIM) - 1) / EE_LANES + 1;
        /* One tile ahead, because loading a vector stalls until its parts have left the core. */
        ee_inputs in[2];
        for (int t = 0; t <= tiles; ++t, row += EE_LANES) {
            if (t < tiles) ee_read(call, row, &in[t % 2]);
            if (t == 0) continue;
            const long long first = tile.first = row - EE_LANES;
            tile.rows = EE_ROWS_OF_TILE;
            tile.passes = 0;
            ee_compute(call, &tile, &in[(t - 1) % 2]);
            ee_resume(call, &tile, -1);
        }
    }
    for (int level = 0; level < EE_QUEUES; ++level) ee_resume(call, &tile, level);
    __builtin_free(tile.queues);
    return 0;
}

/* Linux may queue a new thread behind its busy parent, and move it only milliseconds later. */
static void ee_avoid_this_core(pthread_attr_t *placement) {
#ifdef __GLIBC__
    cpu_set_t allowed;
    const int here = sched_getcpu();
    if (here < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    CPU_CLR(here, &allowed);
    if (CPU_COUNT(&allowed) > 0) pthread_attr_setaffinity_np(placement, sizeof allowed, &allowed);
#endif
}

/* A large allocation is mostly fresh pages. Faulting them in 4 KiB at a time would take several
   times as long as computing a Jacobian. The threshold is NumPy's. */
static void ee_ask_for_huge_pages(void *output, unsigned long long bytes) {
#ifdef MADV_HUGEPAGE
    const unsigned long long page = 2 << 20, skipped = -(unsigned long long)output % page;
    if (bytes >= 2 * page)
        madvise((char *)output + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

/* Threads live for one call. A pool, OpenMP's included, would not survive a fork. If a thread
   cannot start, the others take its rows. */
void ee_kernel(const void *packed_call, int threads) {
    ee_job job;
    pthread_t helpers[EE_MOST_THREADS];
    int started = 0;
    __builtin_memcpy(&job.call, packed_call, sizeof job.call);
    job.next_row = 0;
#define EE_ADVISE(index, offset, width, is_flag)                                        \
    if (!is_flag)                                                                       \
        ee_ask_for_huge_pages(job.call.output[index], job.call.rows * width * sizeof(scalar));
    EE_OUTPUTS(EE_ADVISE)
    if (threads > 1) {
        pthread_attr_t placement;
        pthread_attr_init(&placement);
        ee_avoid_this_core(&placement);
        while (started < threads - 1 && started < EE_MOST_THREADS &&
               pthread_create(&helpers[started], &placement, ee_work, &job) == 0)
            ++started;
        pthread_attr_destroy(&placement);
    }
    ee_work(&job);
    while (started > 0) pthread_join(helpers[--started], 0);
}
