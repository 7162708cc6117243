/* On CUDA a `real` is one number, with one environment in each thread. */
typedef scalar real;
typedef bool flag;

#define EE_INLINE static __device__ __forceinline__
#define EE_REAL(x) ((scalar)(x))
#define EE_RARELY(x) (x)
#define EE_UNROLL _Pragma("unroll")
#define EE_ROLLED _Pragma("unroll 1")
#define EE_FALSE false
#define EE_INFINITY __int_as_float(0x7f800000)
#define EE_NAN __int_as_float(0x7fc00000)
#define EE_END_BLOCK(label)

#define ee_not(a) (!(a))
#define ee_less(a, b) ((a) < (b))
#define ee_less_equal(a, b) ((a) <= (b))
#define ee_not_equal(a, b) ((a) != (b))
#define ee_where(f, a, b) ((f) ? (a) : (b))
#define ee_any(f) (f)
#if EE_DOUBLE
#define ee_abs fabs
#define ee_sqrt sqrt
#define ee_negate_if_odd(bits, x) (__double_as_longlong(bits) & 1 ? -(x) : (x))
#else
#define ee_abs fabsf
#define ee_sqrt sqrtf
#define ee_negate_if_odd(bits, x) (__float_as_int(bits) & 1 ? -(x) : (x))
#endif

/* Both keep a NaN in x. */
EE_INLINE real ee_minimum(real x, real bound) { return bound < x ? bound : x; }
EE_INLINE real ee_maximum(real x, real bound) { return x < bound ? bound : x; }

/* For contacts.h. */
#define EE_LANES 1
#define EE_LANES_IN_VECTORS 0
#define EE_OUTLINED EE_INLINE
#define EE_AT(x, lane) (x)
#define EE_SCALAR_SQRT ee_sqrt
#define ee_lane(f, lane) (f)
#define EE_ROW_OF(lane) row
#define EE_IS_IN_USE(lane) 1

/* Shared memory for values that outlast a collision search. They would otherwise spill to the stack,
   which the driver reserves for every thread that the GPU can hold. */
#define EE_PARKING(count) __shared__ volatile real parked[count][EE_THREADS_PER_BLOCK];
#define EE_PARKED(slot) parked[slot][threadIdx.x]
