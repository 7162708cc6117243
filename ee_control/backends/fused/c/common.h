/* The call's one argument. layout.py packs the same layout. Strides count elements. One row of an
   input is a matrix with `columns` columns. */
typedef struct {
    const scalar *data;
    long long row_stride, outer_stride, column_stride;
} ee_input;
#define EE_ENTRY(input, columns, i) \
    ((i) / (columns) * (input).outer_stride + (i) % (columns) * (input).column_stride)

/* A simulator's joint buffers. With `rows`, the first input is read from `positions`; with
   `targets`, the first output is also written there. */
typedef struct {
    const long long *rows;
    const scalar *positions;
    scalar *targets;
    long long row_stride, column[EE_BUFFER_WIDTH];
} ee_buffers;

typedef struct {
    long long rows;
    ee_input input[EE_INPUT_COUNT];
    void *output[EE_OUTPUT_COUNT];
    ee_buffers buffers;
    scalar parameter[EE_PARAMETER_COUNT];
#if EE_HAS_TABLES
    const scalar *table, *poses;
    long long pose_stride;
#endif
} ee_call;

/* cpu.py defines this for a kernel whose compile time matters more than its last few percent. */
#ifdef EE_LONG
#define EE_TRIGONOMETRY static __attribute__((noinline, const))
#define EE_END_SHORT_BLOCK EE_END_BLOCK
#else
#define EE_TRIGONOMETRY EE_INLINE
#define EE_END_SHORT_BLOCK(label)
#endif

/* Sine, cosine and arctangent are polynomials on a reduced range. The C library's versions do not
   vectorise, and CUDA's add a stack frame. series.py supplies the EE_*_SERIES macros, each a
   polynomial in the square of the reduced argument. */
#define EE_PI 3.14159265358979323846

/* Adding 1.5 * 2^(mantissa bits) pushes the fraction out of a number, and leaves the lowest bit of
   its whole part as the lowest bit of the sum. */
#define EE_SHIFT EE_REAL(EE_DOUBLE ? 6755399441055744.0 : 12582912.0)
EE_INLINE real ee_shifted_half_turns(real x) { return x * EE_REAL(1 / EE_PI) + EE_SHIFT; }

/* x less its whole half turns. Pi comes in parts whose products are exact, as any is inside a
   fused multiply-add. An x too large to hold an angle at all is left large, and may end as NaN. */
EE_INLINE real ee_reduce(real x) {
    const real k = ee_shifted_half_turns(x) - EE_SHIFT;
#if !EE_DOUBLE && (defined(__FMA__) || defined(__CUDA_ARCH__))
    x = x - k * EE_REAL(3.14159274101257324);
    x = x - k * EE_REAL(EE_PI - 3.14159274101257324);
#else
    x = x - k * EE_REAL(3.140625);
    x = x - k * EE_REAL(9.67502593994140625e-4);
    x = x - k * EE_REAL(1.509957990978376432e-7);
#endif
    return x;
}

EE_TRIGONOMETRY real ee_sin(real x) {
    const real r = ee_reduce(x), square = r * r;
    return ee_negate_if_odd(ee_shifted_half_turns(x), r * EE_SIN_SERIES(square));
}

EE_TRIGONOMETRY real ee_cos(real x) {
    const real r = ee_reduce(x), square = r * r;
    return ee_negate_if_odd(ee_shifted_half_turns(x), EE_COS_SERIES(square));
}

/* Measures from the nearest multiple of pi / 4, which leaves a tangent below tan(pi / 8). */
EE_INLINE real ee_atan2(real y, real x) {
    const real up = ee_abs(y), across = ee_abs(x), eighth = EE_REAL(0.41421356237309503);
    /* Most errors are small angles. The rest of the function gives those the same bits. */
    if (!EE_RARELY(ee_any(ee_not(ee_less(up, eighth * x))))) {
        const real t = y / x, square = t * t;
        return t * EE_ATAN_SERIES(square);
    }
    const flag steep = ee_less(across, up);
    const real least = ee_where(steep, across, up), most = ee_where(steep, up, across);
    const flag diagonal = ee_less(eighth * most, least);
    const real rise = ee_where(diagonal, least - most, least);
    const real run = ee_where(diagonal, least + most, most);
    const real t = rise / ee_where(ee_less_equal(run, EE_REAL(0)), EE_REAL(1), run);
    const real square = t * t;
    real angle = t * EE_ATAN_SERIES(square) + ee_where(diagonal, EE_REAL(EE_PI / 4), EE_REAL(0));
    angle = ee_where(steep, EE_REAL(EE_PI / 2) - angle, angle);
    angle = ee_where(ee_less(x, EE_REAL(0)), EE_REAL(EE_PI) - angle, angle);
    return ee_where(ee_less(y, EE_REAL(0)), -angle, angle);
}
