/* Rows differ in how many passes of a loop they need. After EE_FIRST_CHECK passes, and again
   after each doubling, a tile that is partly finished puts its other rows in a queue, from which
   they go on as full tiles. A row's result is the same either way. */
/* Moving rows costs about half a pass. */
#define EE_MOST_MOVED (EE_LANES * 3 / 4)
#define EE_LEAST_PASSES_LEFT 3

/* It is emptied from its end whenever it has a tile's worth, so it never holds two. */
typedef struct {
    scalar values[EE_SAVED_WIDTH + 1][2 * EE_LANES];
    long long rows[2 * EE_LANES];
    int count;
} ee_queue;

/* Where a tile's unfinished rows go. `order` has their lanes first. */
typedef struct {
    bits order;
    scalar *values;
} ee_place;

typedef struct {
    int rows, passes; /* The lanes in use, and the passes that they have behind them. */
    long long first;  /* The first row, while they are consecutive. */
    long long resumed_rows[EE_LANES];
    const scalar *resumed_values;
    ee_place place;
    int may_queue;
    ee_queue *queues; /* Allocated when first needed. */
} ee_tile;

EE_INLINE long long ee_row_of(const ee_tile *tile, int lane) {
    return tile->passes ? tile->resumed_rows[lane] : tile->first + lane;
}

/* Makes room in a queue for the active lanes, if that is worth it. */
static int ee_enqueue(ee_tile *tile, const flag *active, int level) {
    int count = 0;
    __typeof__((bits){0}[0] + 0) order[EE_LANES] = {0};
    for (int lane = 0; lane < tile->rows; ++lane) {
        order[count] = lane;
        count += ee_lane(*active, lane);
    }
    if (count > EE_MOST_MOVED) return 0;
    if (!tile->queues) {
        if (!(tile->queues = (ee_queue *)__builtin_malloc(EE_QUEUES * sizeof(ee_queue)))) return 0;
        for (int i = 0; i < EE_QUEUES; ++i) tile->queues[i].count = 0;
    }
    ee_queue *queue = tile->queues + level;
    for (int i = 0; i < count; ++i) queue->rows[queue->count + i] = ee_row_of(tile, order[i]);
    __builtin_memcpy(&tile->place.order, order, sizeof order);
    tile->place.values = queue->values[0] + queue->count;
    queue->count += count;
    return 1;
}

EE_INLINE int ee_sets_aside(ee_tile *tile, flag active, int at_most, int left) {
    const int passes = at_most - left;
    if (passes < EE_FIRST_CHECK || (passes & (passes - 1)) || !tile->may_queue) return 0;
    const int level = __builtin_ctz(passes / EE_FIRST_CHECK);
    return level < EE_QUEUES && left >= EE_LEAST_PASSES_LEFT && ee_enqueue(tile, &active, level);
}

#ifdef __clang__
#define EE_PERMUTE __builtin_shufflevector
#else
#define EE_PERMUTE __builtin_shuffle
#endif
#define EE_SLOT(values, slot) (*(ee_unaligned *)(values + slot * 2 * EE_LANES))
#define ee_save_real(place, slot, x) (EE_SLOT(place.values, slot) = EE_PERMUTE(x, place.order))
#define ee_save_flag(place, slot, f) ee_save_real(place, slot, ee_where(f, EE_REAL(1), EE_REAL(0)))
#define ee_saved_real(tile, slot) EE_SLOT(tile->resumed_values, slot)
#define ee_saved_flag(tile, slot) ee_less(EE_REAL(0), ee_saved_real(tile, slot))

/* Makes `tile` the last rows of a queue. A short one repeats its first row. */
static void ee_dequeue(ee_tile *tile, int level) {
    ee_queue *queue = tile->queues + level;
    tile->rows = queue->count < EE_LANES ? queue->count : EE_LANES;
    tile->passes = EE_FIRST_CHECK << level;
    queue->count -= tile->rows;
    for (int lane = tile->rows; lane < EE_LANES; ++lane)
        for (int slot = 0; slot < EE_SAVED_WIDTH; ++slot)
            queue->values[slot][lane] = queue->values[slot][0];
    __builtin_memcpy(tile->resumed_rows, queue->rows + queue->count, sizeof tile->resumed_rows);
    tile->resumed_values = queue->values[0] + queue->count;
}
