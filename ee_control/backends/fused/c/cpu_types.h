/* On the CPU a `real` is one SIMD register, with one environment in each lane. Vector types
   (GCC and Clang) make that certain, where an auto-vectoriser may silently give up. */
#if defined(__AVX512F__)
#define EE_BYTES 64
#elif defined(__AVX2__)
#define EE_BYTES 32
#else
#define EE_BYTES 16
#endif
#define EE_LANES ((int)(EE_BYTES / sizeof(scalar)))

typedef scalar real __attribute__((vector_size(EE_BYTES)));
#if EE_DOUBLE
typedef long long bits __attribute__((vector_size(EE_BYTES)));
#define EE_SCALAR_SQRT __builtin_sqrt
#else
typedef int bits __attribute__((vector_size(EE_BYTES)));
#define EE_SCALAR_SQRT __builtin_sqrtf
#endif

#define EE_INLINE static inline __attribute__((always_inline))
#define EE_REAL(x) ((scalar)(x) - (real){0})
#define EE_RARELY(x) __builtin_expect(x, 0)
#define EE_UNROLL _Pragma("GCC unroll 16")
#define EE_ROLLED _Pragma("GCC unroll 1")
#define EE_INFINITY __builtin_inf()
#define EE_NAN __builtin_nan("")

/* GCC's compile time grows with the square of a basic block's length. This ends a block, and
   emits no instruction. The label is local, as a backward kernel repeats a branch's statements. */
#ifdef __clang__
#define EE_END_BLOCK(label)
#else
#define EE_END_BLOCK(label) { __label__ label; __asm__ goto("" :::: label); label:; }
#endif

#if EE_BYTES == 64 && !defined(__clang__)
/* AVX-512 has registers with one bit for each lane. GCC uses them well only when it is told to. */
#if EE_DOUBLE
typedef unsigned char flag;
#define EE_COMPARE(a, b, how) __builtin_ia32_cmppd512_mask(a, b, how, -1, 4)
#define ee_where(f, a, b) __builtin_ia32_blendmpd_512_mask(b, a, f)
#else
typedef unsigned short flag;
#define EE_COMPARE(a, b, how) __builtin_ia32_cmpps512_mask(a, b, how, -1, 4)
#define ee_where(f, a, b) __builtin_ia32_blendmps_512_mask(b, a, f)
#endif
#define ee_less(a, b) EE_COMPARE(a, b, 17)
#define ee_less_equal(a, b) EE_COMPARE(a, b, 18)
#define ee_not_equal(a, b) EE_COMPARE(a, b, 4)
#define ee_lane(f, lane) ((f) >> (lane) & 1)
EE_INLINE int ee_any(flag f) { return f != 0; }
#else
typedef bits flag;
#define ee_less(a, b) ((flag)((a) < (b)))
#define ee_less_equal(a, b) ((flag)((a) <= (b)))
#define ee_not_equal(a, b) ((flag)((a) != (b)))
#define ee_lane(f, lane) ((f)[lane] & 1)
#if EE_BYTES == 32 && EE_DOUBLE
#define ee_where(f, a, b) __builtin_ia32_blendvpd256(b, a, (real)(f))
#elif EE_BYTES == 32 /* GCC would otherwise spend three instructions on most of these. */
#define ee_where(f, a, b) __builtin_ia32_blendvps256(b, a, (real)(f))
#else
#define ee_where(f, a, b) ((real)(((f) & (bits)(a)) | (~(f) & (bits)(b))))
#endif
EE_INLINE int ee_any(flag f) {
#if EE_BYTES == 32
    typedef float eight __attribute__((vector_size(32)));
    return __builtin_ia32_movmskps256((eight)f) != 0;
#else
    unsigned long long words[EE_BYTES / 8], any = 0;
    __builtin_memcpy(words, &f, sizeof f);
    for (int word = 0; word < EE_BYTES / 8; ++word) any |= words[word];
    return any != 0;
#endif
}
#endif

#define EE_FALSE ((flag){0})
#define ee_not(a) ((flag) ~(a))
#define ee_abs(x) ((real)((bits)(x) & ~(bits)EE_REAL(-0.0)))
#define ee_negate_if_odd(n, x) ((real)((bits)(x) ^ ((bits)(n) << (8 * sizeof(scalar) - 1))))

/* Both keep a NaN in x. x86 has one instruction for each, which C's vector types cannot spell. */
#ifdef __AVX__
#if EE_DOUBLE
#define EE_PACKED(instruction) instruction "pd %1, %2, %0"
#else
#define EE_PACKED(instruction) instruction "ps %1, %2, %0"
#endif
EE_INLINE real ee_minimum(real x, real bound) {
    __asm__(EE_PACKED("vmin") : "=v"(x) : "v"(x), "v"(bound));
    return x;
}
EE_INLINE real ee_maximum(real x, real bound) {
    __asm__(EE_PACKED("vmax") : "=v"(x) : "v"(x), "v"(bound));
    return x;
}
#else
EE_INLINE real ee_minimum(real x, real bound) { return ee_where(ee_less(bound, x), bound, x); }
EE_INLINE real ee_maximum(real x, real bound) { return ee_where(ee_less(x, bound), bound, x); }
#endif

EE_INLINE real ee_sqrt(real x) {
    scalar lanes[EE_LANES];
    __builtin_memcpy(lanes, &x, sizeof x);
#pragma omp simd
    for (int lane = 0; lane < EE_LANES; ++lane) lanes[lane] = EE_SCALAR_SQRT(lanes[lane]);
    __builtin_memcpy(&x, lanes, sizeof x);
    return x;
}

/* For contacts.h, which also puts one shape's vertices in the lanes. */
typedef scalar ee_unaligned __attribute__((vector_size(EE_BYTES), aligned(1), may_alias));
#define EE_LANES_IN_VECTORS 1
#define EE_OUTLINED static __attribute__((noinline, noclone))
#define EE_AT(x, lane) (x)[lane]
#define EE_VECTOR(numbers) (*(const ee_unaligned *)(numbers))
#define EE_ROW_OF(lane) ee_row_of(tile, EE_IS_IN_USE(lane) * lane)
#define EE_IS_IN_USE(lane) (lane < tile->rows)

/* In every lane. */
EE_INLINE real ee_largest(real x) {
    real most = x;
    bits lanes;
    EE_UNROLL for (int lane = 0; lane < EE_LANES; ++lane) lanes[lane] = lane;
#ifdef __clang__
    EE_UNROLL for (int lane = 0; lane < EE_LANES; ++lane) most = ee_maximum(most, EE_REAL(x[lane]));
#else
    EE_UNROLL for (int k = 1; k < EE_LANES; k *= 2) most = ee_maximum(most, __builtin_shuffle(most, lanes ^ k));
#endif
    return most;
}

EE_INLINE int ee_lane_of_largest(real x) {
    const flag is_most = ee_less_equal(ee_largest(x), x);
    unsigned found = 0;
#if EE_BYTES == 32 && !EE_DOUBLE
    found = __builtin_ia32_movmskps256((real)is_most);
#else
    EE_UNROLL for (int lane = 0; lane < EE_LANES; ++lane) found |= ee_lane(is_most, lane) << lane;
#endif
    return found ? __builtin_ctz(found) : 0;
}
