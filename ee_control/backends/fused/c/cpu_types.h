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
typedef long long flag __attribute__((vector_size(EE_BYTES)));
#define EE_SCALAR_SQRT __builtin_sqrt
#else
typedef int flag __attribute__((vector_size(EE_BYTES)));
#define EE_SCALAR_SQRT __builtin_sqrtf
#endif

#define EE_INLINE static inline __attribute__((always_inline))
#define EE_REAL(x) ((scalar)(x) - (real){0})
#define EE_FALSE ((flag){0})
#define EE_INFINITY __builtin_inf()
#define EE_NAN __builtin_nan("")

/* GCC's compile time grows with the square of a basic block's length. This ends a block, and
   emits no instruction. */
#ifdef __clang__
#define EE_END_BLOCK(label)
#else
#define EE_END_BLOCK(label) __asm__ goto("" :::: label); label:;
#endif

#define ee_not(a) (~(a))
#define ee_less(a, b) ((flag)((a) < (b)))
#define ee_less_equal(a, b) ((flag)((a) <= (b)))
#define ee_where(f, a, b) ((real)(((f) & (flag)(a)) | (~(f) & (flag)(b))))
#define ee_abs(x) ((real)((flag)(x) & ~(flag)EE_REAL(-0.0)))

EE_INLINE real ee_sqrt(real x) {
    scalar lanes[EE_LANES];
    __builtin_memcpy(lanes, &x, sizeof x);
#pragma omp simd
    for (int lane = 0; lane < EE_LANES; ++lane) lanes[lane] = EE_SCALAR_SQRT(lanes[lane]);
    __builtin_memcpy(&x, lanes, sizeof x);
    return x;
}

EE_INLINE int ee_any(flag f) {
    unsigned long long words[EE_BYTES / 8], any = 0;
    __builtin_memcpy(words, &f, sizeof f);
    for (int word = 0; word < EE_BYTES / 8; ++word) any |= words[word];
    return any != 0;
}
