/* The collision queries. control/collision/sweep.py has the method, program/tables.py the layout of
   the table, and backends/contacts.py the same search in NumPy.

   All lanes walk through the pairs together, and drop those whose bounds stay apart. The few pairs
   that are left are searched one lane at a time. No frame is stored, so a GPU needs little stack. */
#define EE_EACH(i, count) EE_UNROLL for (int i = 0; i < count; ++i)
#define EE_EACH_LANE(lane) for (int lane = 0; lane < EE_LANES; ++lane)
#define EE_DOT(a, b) ((a)[0] * (b)[0] + (a)[1] * (b)[1] + (a)[2] * (b)[2])
#define EE_MIN(a, b) ((b) < (a) ? (b) : (a))
#define EE_MAX(a, b) ((a) < (b) ? (b) : (a))
#define EE_ANY_PAIR 2 /* As `moves`: the first pair that blocks ends the search. */
#define EE_ALL_LANES -1
#define EE_OF(x, lane) (lane == EE_ALL_LANES ? (x) : EE_REAL(EE_AT(x, lane)))
#define EE_STEP_SIZE (EE_STEP_FRAME + 12)
#define EE_GJK_TOLERANCE ((scalar)(EE_DOUBLE ? 1e-10 : 1e-6))

typedef struct {
    const scalar *table, *poses, *numbers[EE_LANES];
    long long pose_stride, stride;
} ee_world;

typedef struct { real m[3][4]; } ee_frame;

EE_INLINE const scalar *ee_record(const ee_world *world, scalar offset) {
    return world->table + (int)offset;
}

EE_INLINE real ee_number(const ee_world *world, scalar reference, int i) {
    real x = EE_REAL(0);
    if (reference >= 0) return EE_REAL(ee_record(world, reference)[i]);
    const long long column = (i - 1 - (int)reference) * world->stride;
    EE_EACH_LANE(lane) EE_AT(x, lane) = world->numbers[lane][column];
    return x;
}

EE_INLINE real ee_has_bad_numbers(const ee_world *world) {
    const scalar *check = ee_record(world, world->table[EE_HEADER_CHECKS]);
    flag is_good = ee_not(EE_FALSE);
    for (int left = (int)world->table[EE_HEADER_CHECK_COUNT]; left > 0; --left, check += EE_CHECK_SIZE) {
        real square = EE_REAL(0);
        for (int i = 0; i < (int)check[EE_CHECK_COUNT]; ++i) {
            const real x = ee_number(world, -1 - check[EE_CHECK_COLUMN], i);
            is_good = is_good & ee_less_equal(EE_REAL(check[EE_CHECK_LEAST]), x);
            is_good = is_good & ee_less(x, EE_REAL(EE_INFINITY));
            square += x * x;
        }
        is_good = is_good & ee_less_equal(EE_REAL(check[EE_CHECK_LEAST_SQUARE]), square);
    }
    return ee_where(is_good, EE_REAL(0), EE_REAL(1));
}

/* Frames. */

EE_INLINE ee_frame ee_constant_frame(const scalar *numbers) {
    ee_frame frame;
    EE_EACH(i, 3) EE_EACH(j, 4) frame.m[i][j] = EE_REAL(numbers ? numbers[4 * i + j] : i == j);
    return frame;
}

EE_INLINE ee_frame ee_times(const ee_frame *a, const ee_frame *b) {
    ee_frame c;
    EE_EACH(i, 3) {
        EE_EACH(j, 4)
            c.m[i][j] = a->m[i][0] * b->m[0][j] + a->m[i][1] * b->m[1][j] + a->m[i][2] * b->m[2][j];
        c.m[i][3] += a->m[i][3];
    }
    return c;
}

EE_INLINE ee_frame ee_inverse(const ee_frame *a) {
    ee_frame b;
    EE_EACH(i, 3) {
        EE_EACH(j, 3) b.m[i][j] = a->m[j][i];
        b.m[i][3] = -(a->m[0][i] * a->m[0][3] + a->m[1][i] * a->m[1][3] + a->m[2][i] * a->m[2][3]);
    }
    return b;
}

/* From a position and a wxyz quaternion of any length. */
EE_INLINE ee_frame ee_posed(const real *pose) {
    const real w = pose[3], x = pose[4], y = pose[5], z = pose[6];
    const real s = 2 / (w * w + x * x + y * y + z * z);
    const ee_frame frame = {{
        {1 - s * (y * y + z * z), s * (x * y - w * z), s * (x * z + w * y), pose[0]},
        {s * (x * y + w * z), 1 - s * (x * x + z * z), s * (y * z - w * x), pose[1]},
        {s * (x * z - w * y), s * (y * z + w * x), 1 - s * (x * x + y * y), pose[2]},
    }};
    return frame;
}

EE_INLINE ee_frame ee_simulated(const ee_world *world, scalar reference) {
    const real rows = ee_number(world, reference, 0);
    real pose[7];
    EE_EACH_LANE(lane) {
        const int row = (int)EE_AT(rows, lane);
        const scalar *from = row < 0 ? world->numbers[lane] + (-1 - row) * world->stride
                                     : world->poses + row * world->pose_stride;
        EE_EACH(i, 7) EE_AT(pose[i], lane) = from[row < 0 ? i * world->stride : i];
    }
    return ee_posed(pose);
}

/* A part in each lane's environment. */
typedef struct {
    const scalar *record;
    int is_placed;
    flag is_present;
    real tree, scale[3], radius;
    ee_frame in_body;
} ee_part;

EE_OUTLINED void ee_place_part(const ee_world *world, ee_part *part) {
    const scalar *record = part->record;
    const int kind = (int)record[EE_PART_KIND];
    const real on = ee_number(world, record[EE_PART_SWITCH], 0);
    part->is_present = ee_not(ee_not_equal(on, EE_REAL(record[EE_PART_WHEN])));
    part->is_present = part->is_present & ee_less_equal(EE_REAL(0), part->tree);
    part->radius = ee_number(world, record[EE_PART_RADIUS], 0);
    EE_EACH(i, 3) part->scale[i] = ee_number(world, record[EE_PART_X + i], 0);
    if (kind == EE_KIND_SIMULATED) {
        const ee_frame own = ee_simulated(world, record[EE_PART_POSITION]);
        const ee_frame link = ee_simulated(world, record[EE_PART_TURN]), back = ee_inverse(&link);
        const ee_frame fixed = ee_constant_frame(ee_record(world, record[EE_PART_FRAME]));
        const ee_frame in_link = ee_times(&back, &own);
        part->in_body = ee_times(&fixed, &in_link);
        return;
    }
    real pose[7], *turn = pose + 3;
    EE_EACH(i, 3) pose[i] = ee_number(world, record[EE_PART_POSITION], i);
    EE_EACH(i, 3) turn[i] = ee_number(world, record[EE_PART_TURN], i);
    if (kind == EE_KIND_POSED) {
        turn[3] = ee_number(world, record[EE_PART_TURN], 3);
    } else { /* The shortest turn of z onto the vector; or from below, that after a half turn. */
        if (kind == EE_KIND_SEGMENT) EE_EACH(i, 3) pose[i] += turn[i] = (turn[i] - pose[i]) / 2;
        const real x = turn[0], y = turn[1], length = ee_sqrt(EE_DOT(turn, turn)) + (scalar)1e-15;
        const real along = length + ee_abs(turn[2]);
        const flag is_down = ee_less(turn[2], EE_REAL(0));
        turn[0] = ee_where(is_down, -y, along), turn[1] = ee_where(is_down, along, -y);
        turn[2] = ee_where(is_down, EE_REAL(0), x), turn[3] = ee_where(is_down, x, EE_REAL(0));
        if (kind == EE_KIND_SEGMENT) part->scale[2] = length;
    }
    part->in_body = ee_posed(pose);
    if (!record[EE_PART_BODY]) return;
    const ee_frame tip = ee_constant_frame(ee_record(world, record[EE_PART_FRAME]));
    part->in_body = ee_times(&tip, &part->in_body);
}

/* From the second part's own vertices, which are not scaled, through the frame of its body. */
EE_INLINE ee_frame ee_from_vertices(const ee_frame *body, const ee_part *part, int lane) {
    ee_frame own;
    EE_EACH(i, 3) EE_EACH(j, 4) own.m[i][j] = EE_OF(part->in_body.m[i][j], lane);
    EE_EACH(i, 3) EE_EACH(j, 3) own.m[i][j] *= EE_OF(part->scale[j], lane);
    return ee_times(body, &own);
}

EE_INLINE void ee_read_part(const ee_world *world, scalar offset, ee_part *part) {
    part->record = ee_record(world, offset);
    part->tree = ee_number(world, part->record[EE_PART_TREE], 0);
    part->is_placed = part->record[EE_PART_KIND] != EE_KIND_FIXED;
    part->is_present = ee_not(EE_FALSE);
    part->radius = EE_REAL(0);
    EE_EACH(i, 3) part->scale[i] = EE_REAL(1);
    part->in_body = ee_constant_frame(0);
    if (part->is_placed) ee_place_part(world, part);
}

EE_INLINE const scalar *ee_tree(const ee_world *world, const ee_part *part, int lane) {
    const int number = EE_MAX((int)EE_AT(part->tree, lane), 0);
    return ee_record(world, ee_record(world, world->table[EE_HEADER_TREES])[number]);
}

EE_INLINE real ee_bound(const ee_world *world, const ee_part *part, int i) {
    real x = EE_REAL(0);
    if (!EE_RARELY(part->record[EE_PART_TREE] < 0)) return EE_REAL(ee_tree(world, part, 0)[i]);
    EE_EACH_LANE(lane) EE_AT(x, lane) = ee_tree(world, part, lane)[i];
    return x;
}

/* What all lanes were asked. */
typedef struct {
    real q[EE_JOINTS], change[EE_JOINTS], margin, added, braking;
} ee_motion;

/* Moves a frame along a path, at these shares of the motion of one lane, or of each lane's own. */
EE_INLINE void ee_walk(ee_frame *frame, const scalar *path, const ee_motion *motion, real time, int lane) {
    const scalar *step = path + 1;
    EE_ROLLED for (int left = (int)path[0]; left > 0; --left, step += EE_STEP_SIZE) {
        const int driver = (int)step[EE_STEP_DRIVER];
        const real q = EE_OF(motion->q[driver], lane) + time * EE_OF(motion->change[driver], lane);
        const real position = step[EE_STEP_OFFSET] + step[EE_STEP_MULTIPLIER] * q;
        const real slide = step[EE_STEP_SLIDES] * position, angle = position - slide;
        const real sine = ee_sin(angle), cosine = ee_cos(angle);
        const scalar *f = step + EE_STEP_FRAME;
        EE_EACH(i, 3) {
            real *row = frame->m[i], next[4];
            EE_EACH(j, 4) next[j] = row[0] * f[j] + row[1] * f[4 + j] + row[2] * f[8 + j];
            row[0] = cosine * next[0] + sine * next[1], row[1] = cosine * next[1] - sine * next[0];
            row[2] = next[2], row[3] += next[3] + slide * next[2];
        }
    }
}

/* Bounds the second or the fifth derivative of any point within `reach` of a path's last body. Each
   link adds its length times that power of the joint moves that turn it. */
EE_INLINE real ee_derivative(const scalar *path, const ee_motion *motion, real reach, int order) {
    const scalar *step = path + 1;
    real angle = EE_REAL(0), lower_power = EE_REAL(0), bound = EE_REAL(0);
    EE_ROLLED for (int left = (int)path[0]; left > 0; --left, step += EE_STEP_SIZE) {
        const int driver = (int)step[EE_STEP_DRIVER];
        const real move = ee_abs(step[EE_STEP_MULTIPLIER] * motion->change[driver]);
        bound += step[EE_STEP_LENGTH] * angle * lower_power;
        if (step[EE_STEP_SLIDES]) {
            const real at = step[EE_STEP_OFFSET] + step[EE_STEP_MULTIPLIER] * motion->q[driver];
            bound += ((ee_abs(at) + move) * angle + (scalar)order * move) * lower_power;
        } else {
            angle += move;
            lower_power = order == 2 ? angle : (angle * angle) * (angle * angle);
        }
    }
    return bound + reach * angle * lower_power;
}

/* Two convex shapes, in one lane. The plane and the second's frame are in the first part's frame. */

EE_INLINE void ee_vertex(const scalar *leaf, int index, scalar *vertex) {
    EE_EACH(i, 3) vertex[i] = leaf[EE_LEAF_VERTICES + i * (int)leaf[EE_LEAF_STRIDE] + index];
}

/* The vertex that is furthest along a direction. */
EE_OUTLINED int ee_support(const scalar *leaf, scalar x, scalar y, scalar z) {
    const int count = (int)leaf[EE_LEAF_COUNT], stride = (int)leaf[EE_LEAF_STRIDE];
    const scalar *xs = leaf + EE_LEAF_VERTICES, *ys = xs + stride, *zs = ys + stride;
#if EE_LANES_IN_VECTORS
    if (count > EE_FEW_VERTICES) {
        real most = EE_REAL(-EE_INFINITY), at = EE_REAL(0), index = at;
        for (int i = 0; i < count; i += EE_LANES, index += (scalar)EE_LANES) {
            const real height = x * EE_VECTOR(xs + i) + y * EE_VECTOR(ys + i) + z * EE_VECTOR(zs + i);
            at = ee_where(ee_less(most, height), index, at);
            most = ee_maximum(most, height);
        }
        const int lane = ee_lane_of_largest(most);
        return (int)at[lane] + lane;
    }
#endif
    scalar most = -EE_INFINITY;
    int at = 0;
    EE_ROLLED for (int i = 0; i < count; ++i) {
        const scalar height = x * xs[i] + y * ys[i] + z * zs[i];
        at = most < height ? i : at, most = EE_MAX(most, height);
    }
    return at;
}

/* The lowest vertex's height above each of five planes. */
EE_INLINE void ee_heights(const scalar *leaf, const scalar (*planes)[4], scalar *heights) {
    const int count = (int)leaf[EE_LEAF_COUNT], stride = (int)leaf[EE_LEAF_STRIDE];
    const scalar *xs = leaf + EE_LEAF_VERTICES, *ys = xs + stride, *zs = ys + stride;
#if EE_LANES_IN_VECTORS
    if (count > EE_FEW_VERTICES) {
        real most[5];
        EE_EACH(k, 5) most[k] = EE_REAL(-EE_INFINITY);
        EE_ROLLED for (int i = 0; i < count; i += EE_LANES) EE_EACH(k, 5) {
            const real xy = -planes[k][0] * EE_VECTOR(xs + i) - planes[k][1] * EE_VECTOR(ys + i);
            most[k] = ee_maximum(xy - planes[k][2] * EE_VECTOR(zs + i), most[k]);
        }
        EE_EACH(k, 5) heights[k] = planes[k][3] - ee_largest(most[k])[0];
        return;
    }
#endif
    EE_EACH(k, 5) heights[k] = EE_INFINITY;
    EE_ROLLED for (int i = 0; i < count; ++i) EE_EACH(k, 5) {
        const scalar height = planes[k][0] * xs[i] + planes[k][1] * ys[i] + planes[k][2] * zs[i] + planes[k][3];
        heights[k] = EE_MIN(height, heights[k]);
    }
}

typedef struct {
    const scalar *first, *second;
    scalar scale[3], frame[3][4];
} ee_shapes;

/* From a vertex of the first shape to one of the second. Each has 15 bits of `vertices`. */
typedef struct { scalar w[3]; int vertices; } ee_corner;

typedef struct {
    scalar normal[3], gap, most;
    int vertices[3], is_nearest;
} ee_plane;

EE_INLINE ee_corner ee_corner_along(const ee_shapes *shapes, const scalar *n) {
    scalar a[3] = {0, 0, 0}, b[3], d[3];
    int top = 0;
    EE_EACH(j, 3) d[j] = -(n[0] * shapes->frame[0][j] + n[1] * shapes->frame[1][j] + n[2] * shapes->frame[2][j]);
    const int bottom = ee_support(shapes->second, d[0], d[1], d[2]);
    if (shapes->first[EE_LEAF_COUNT]) {
        const scalar *s = shapes->scale;
        ee_vertex(shapes->first, top = ee_support(shapes->first, n[0] * s[0], n[1] * s[1], n[2] * s[2]), a);
    }
    ee_vertex(shapes->second, bottom, b);
    ee_corner corner;
    EE_EACH(i, 3) corner.w[i] = EE_DOT(shapes->frame[i], b) + shapes->frame[i][3] - a[i] * shapes->scale[i];
    corner.vertices = top << 15 | bottom;
    return corner;
}

EE_INLINE void ee_cross(const scalar *a, const scalar *b, scalar *c) {
    EE_EACH(i, 3) c[i] = a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3];
}

/* Makes the simplex that face, edge or corner at `apex` which is nearest the origin. */
EE_INLINE void ee_reduce_simplex(ee_corner *simplex, int *count, ee_corner apex, scalar *nearest) {
    const scalar *a = apex.w;
    const int before = *count;
    ee_corner second = apex, third = apex;
    scalar least = EE_DOT(a, a), sides[3][3], moments[3][3], squares[3];
    EE_EACH(k, 3) nearest[k] = a[k];
    *count = 1;
    EE_EACH(i, 3) {
        if (i >= before) continue;
        scalar *u = sides[i], on[3];
        EE_EACH(k, 3) u[k] = simplex[i].w[k] - a[k];
        ee_cross(a, u, moments[i]);
        const scalar inverse = 1 / (squares[i] = EE_DOT(u, u)), along = -EE_DOT(a, u) * inverse;
        if (!(along > 0)) continue;
        /* Through cross products, so that it is square to a long edge in spite of rounding. */
        ee_cross(u, moments[i], on);
        EE_EACH(k, 3) on[k] = along < 1 ? on[k] * inverse : simplex[i].w[k];
        if (EE_DOT(on, on) > least) continue;
        EE_EACH(k, 3) nearest[k] = on[k];
        least = EE_DOT(on, on), second = simplex[i], *count = 2;
    }
    /* Near its edge a face is nearer only by rounding, but its normal is the right one. */
    least *= 1 + 100 * EE_GJK_TOLERANCE;
    EE_EACH(i, 3) {
        const int j = (i + 1) % 3;
        if (before < (i ? 3 : 2)) continue;
        scalar normal[3];
        ee_cross(sides[i], sides[j], normal);
        const scalar area = EE_DOT(normal, normal), height = EE_DOT(normal, a);
        const scalar s = -EE_DOT(moments[j], normal), t = EE_DOT(moments[i], normal);
        if (!(s > 0 && t > 0 && s + t < area && area > (scalar)1e-11 * squares[i] * squares[j])) continue;
        if (height * height > least * area) continue;
        EE_EACH(k, 3) nearest[k] = normal[k] * (height / area);
        least = EE_DOT(nearest, nearest), second = simplex[i], third = simplex[j], *count = 3;
    }
    simplex[0] = apex, simplex[1] = second, simplex[2] = third;
}

/* GJK, from the plane's normal, until it has found a gap of `enough` that is at least this
   share of the distance. robot/collision/gjk.py says how
   it treats shapes that overlap. */
EE_OUTLINED void ee_separate(ee_shapes *shapes, ee_plane *plane, scalar enough, scalar share) {
    scalar pushed[3] = {0, 0, 0};
    EE_ROLLED for (int pushes = 0; pushes <= EE_GJK_PUSHES; ++pushes) {
        ee_corner simplex[3];
        scalar n[3], length = EE_INFINITY;
        int count = 0;
        EE_EACH(i, 3) n[i] = plane->normal[i];
        plane->most = EE_INFINITY, plane->is_nearest = 0;
        EE_ROLLED for (int iteration = 0; iteration <= EE_GJK_ITERATIONS; ++iteration) {
            const ee_corner corner = ee_corner_along(shapes, n);
            const scalar gap = EE_DOT(n, corner.w);
            if (!count || gap > plane->gap) {
                EE_EACH(i, 3) plane->normal[i] = n[i], plane->vertices[i] = corner.vertices;
                plane->gap = gap;
            }
            if (!shapes->first[EE_LEAF_COUNT] || (!pushes && !(gap <= enough) && !(share > 0 && gap < share * length))) {
                plane->most = gap;
                return;
            }
            int is_known = 0;
            EE_EACH(i, 3) is_known |= i < count && simplex[i].vertices == corner.vertices;
            if (is_known || length - gap <= EE_GJK_TOLERANCE) {
                plane->is_nearest = !pushes && gap > (scalar)EE_GJK_TOUCHING_M;
                if (plane->is_nearest) EE_EACH(i, 3) plane->vertices[i] = simplex[i].vertices;
                break;
            }
            ee_reduce_simplex(simplex, &count, corner, n);
            length = EE_SCALAR_SQRT(EE_DOT(n, n));
            if (!(length > (scalar)(0.1 * EE_GJK_TOUCHING_M) && length <= (scalar)1.001 * plane->most)) break;
            plane->most = EE_MIN(plane->most, length);
            EE_EACH(i, 3) n[i] *= 1 / length;
        }
        if (!pushes && plane->gap > (scalar)EE_GJK_TOUCHING_M) return;
        plane->most = plane->gap -= EE_DOT(plane->normal, pushed);
        EE_EACH(i, 3) {
            const scalar push = ((scalar)EE_GJK_PUSH_M - plane->gap) * plane->normal[i];
            shapes->frame[i][3] += push - pushed[i], pushed[i] = push;
        }
    }
}

/* The way from a box to a point, or if that is inside, the normal of the nearest face. */
EE_INLINE void ee_guess_normal(const scalar *lower, const scalar *upper, const scalar *point, scalar *n) {
    scalar beyond[3];
    EE_EACH(i, 3) beyond[i] = EE_MAX(lower[i] - point[i], point[i] - upper[i]);
    const scalar most = EE_MAX(EE_MAX(beyond[0], beyond[1]), beyond[2]);
    EE_EACH(i, 3) {
        n[i] = most > (scalar)EE_GJK_TOUCHING_M ? EE_MAX(beyond[i], 0) : beyond[i] == most;
        n[i] = 2 * point[i] < lower[i] + upper[i] ? -n[i] : n[i];
    }
    const scalar inverse = 1 / EE_SCALAR_SQRT(EE_DOT(n, n));
    EE_EACH(i, 3) n[i] *= inverse;
}

/* A triangle's, on the side of a point. */
EE_INLINE void ee_face_normal(const scalar *leaf, const scalar *point, scalar *n) {
    scalar corners[3][3], away[3];
    EE_EACH(k, 3) ee_vertex(leaf, k, corners[k]);
    EE_EACH(i, 3) corners[1][i] -= corners[0][i], corners[2][i] -= corners[0][i], away[i] = point[i] - corners[0][i];
    ee_cross(corners[1], corners[2], n);
    const scalar inverse = (EE_DOT(n, away) < 0 ? -1 : 1) / EE_SCALAR_SQRT(EE_DOT(n, n));
    EE_EACH(i, 3) n[i] *= inverse;
}

/* A pair of parts in all lanes. */
typedef struct {
    ee_part first, second;
    const scalar *path;
    real radii, margin, wide_margin, braking, remainder;
    ee_frame samples; /* What `ee_samples` gives for the whole motion of one lane, if that is known. */
    int has_samples;
} ee_pair;

typedef struct {
    ee_plane plane;
    scalar depth, time, follows, within;
    int control;
    scalar control_normal[3];
} ee_witness;

EE_INLINE void ee_report_point(real *out, const ee_part *part, const scalar *point, int is_point, int lane) {
    EE_EACH(i, 3) {
        scalar x = is_point ? EE_AT(part->in_body.m[i][3], lane) : 0;
        EE_EACH(j, 3) {
            const scalar scale = is_point ? EE_AT(part->scale[j], lane) : 1;
            x += EE_AT(part->in_body.m[i][j], lane) * scale * point[j];
        }
        EE_AT(out[i], lane) = x;
    }
}

EE_INLINE void ee_report(
    const ee_world *world, const ee_pair *pair, const ee_shapes *shapes, const ee_witness *found,
    int lane, real *out
) {
    const ee_plane *plane = &found->plane;
    scalar point[3] = {0, 0, 0};
    EE_AT(out[EE_CONTACT_DEPTH], lane) = found->depth;
    EE_AT(out[EE_CONTACT_TIME], lane) = found->time;
    EE_AT(out[EE_CONTACT_CONTROL], lane) = found->control;
    EE_AT(out[EE_CONTACT_FOLLOWS], lane) = found->follows;
    EE_AT(out[EE_CONTACT_WITHIN], lane) = found->within;
    EE_AT(out[EE_CONTACT_IS_NEAREST], lane) = plane->is_nearest;
    EE_EACH(side, 2) {
        const ee_part *part = side ? &pair->second : &pair->first;
        const scalar *leaf = side ? shapes->second : shapes->first;
        const real names = ee_number(world, part->record[EE_PART_NAME], 0);
        const scalar name = EE_AT(names, lane);
        EE_AT(out[EE_CONTACT_NAMES + side], lane) = name < 0 ? leaf[EE_LEAF_NAME] : name;
        EE_AT(out[EE_CONTACT_BODIES + side], lane) = part->record[EE_PART_BODY];
        EE_EACH(k, 3) {
            const int vertex = side ? plane->vertices[k] & 0x7fff : plane->vertices[k] >> 15;
            if (leaf[EE_LEAF_COUNT]) ee_vertex(leaf, vertex, point);
            ee_report_point(out + (side ? EE_CONTACT_SECONDS : EE_CONTACT_FIRSTS) + 3 * k, part, point, 1, lane);
        }
    }
    const scalar *up = found->control_normal;
    ee_vertex(shapes->second, ee_support(shapes->second, -up[0], -up[1], -up[2]), point);
    ee_report_point(out + EE_CONTACT_VERTEX, &pair->second, point, 1, lane);
    ee_report_point(out + EE_CONTACT_NORMAL, &pair->first, plane->normal, 0, lane);
}

/* The second part's frame in the first's, with a sample of one lane's motion in each lane. */
EE_INLINE ee_frame ee_samples(
    const ee_motion *motion, const ee_pair *pair, int first_sample, scalar time, scalar span, int lane
) {
    const scalar shares[] = EE_SHARES;
    ee_frame in_body, frame;
    real times;
    EE_EACH(l, EE_LANES) {
        scalar share = 1;
        EE_EACH(k, 4) share = first_sample + l == k ? shares[k] : share;
        EE_AT(times, l) = share;
    }
    EE_EACH(i, 3) EE_EACH(j, 4) in_body.m[i][j] = EE_OF(pair->first.in_body.m[i][j], lane);
    frame = ee_inverse(&in_body);
    ee_walk(&frame, pair->path, motion, time + span * times, lane);
    return EE_RARELY(pair->second.is_placed) ? ee_from_vertices(&frame, &pair->second, lane) : frame;
}

/* Reports two leaves if they are worse than what `out` has. `box` is around the first. If the second
   is the hull of several, that may not settle them, and it returns 0. */
EE_OUTLINED int ee_search_leaves(
    const ee_world *world, const ee_motion *motion, ee_pair *pair, const scalar *first,
    const scalar *box, const scalar *second, int is_hull, int moves, int lane, real *out
) {
    const scalar worst = EE_AT(out[EE_CONTACT_DEPTH], lane), margin = EE_AT(pair->margin, lane);
    const scalar radii = first[EE_LEAF_RADIUS] + second[EE_LEAF_RADIUS] + EE_AT(pair->radii, lane);
    const scalar to_controls[4][4] = EE_TO_CONTROL_VALUES;
    ee_shapes shapes;
    ee_plane plane;
    ee_witness found;
    scalar time = 0, span = 1, floor = 0, top = 0, follows = 0, within = 0;
    int has_advanced = 1, is_at_vertex = 1, keeps_margin = 1;
    shapes.first = first, shapes.second = second, found.depth = EE_INFINITY;
    EE_EACH(i, 3) shapes.scale[i] = EE_AT(pair->first.scale[i], lane);

    EE_ROLLED for (int planes = -(moves && first[EE_LEAF_COUNT] == 3); planes < EE_MOST_PLANES; ++planes) {
        const int is_face = planes < 0;
        /* The plane in the second shape's frame: at the first sample, and the rises to the others. */
        scalar controls[5][4], rises[4][4] = {{0}};
        EE_ROLLED for (int sample = 0; sample < (moves ? 5 : 1); sample += EE_LANES) {
            const int is_kept = planes <= 0 && (!moves || EE_LANES >= 5);
            ee_frame frame;
            if (is_kept && pair->has_samples) frame = pair->samples;
            else frame = ee_samples(motion, pair, sample, time, span, lane);
            if (is_kept && !pair->has_samples) pair->samples = frame, pair->has_samples = 1;
            if (!sample && has_advanced) {
                EE_EACH(i, 3) EE_EACH(j, 4) shapes.frame[i][j] = EE_AT(frame.m[i][j], 0);
                if (planes <= 0) {
                    const scalar *own = ee_tree(world, &pair->second, lane);
                    scalar middle[3], point[3], lower[3], upper[3];
                    EE_EACH(i, 3) middle[i] = (own[EE_TREE_LOWER + i] + own[EE_TREE_UPPER + i]) / 2;
                    EE_EACH(i, 3) {
                        point[i] = EE_DOT(shapes.frame[i], middle) + shapes.frame[i][3];
                        lower[i] = box[i] * shapes.scale[i], upper[i] = box[3 + i] * shapes.scale[i];
                    }
                    if (is_face) ee_face_normal(first, point, plane.normal);
                    else ee_guess_normal(lower, upper, point, plane.normal);
                }
                /* Only a pair that may be reported needs its nearest points. */
                const int is_rough = moves == EE_ANY_PAIR && !planes;
                const scalar enough = !moves ? radii - worst : is_rough ? radii + margin : EE_INFINITY;
                ee_separate(&shapes, &plane, is_face ? -EE_INFINITY : enough, is_rough * (scalar)0.7);
                EE_EACH(k, 3) is_at_vertex &= !((plane.vertices[0] ^ plane.vertices[k]) & 0x7fff);
                is_at_vertex &= plane.is_nearest || is_face || !first[EE_LEAF_COUNT];
                if (!moves) break;
                scalar highest[3] = {0, 0, 0}, d[3];
                EE_EACH(i, 3) d[i] = plane.normal[i] * shapes.scale[i];
                if (first[EE_LEAF_COUNT]) ee_vertex(first, ee_support(first, d[0], d[1], d[2]), highest);
                top = EE_DOT(d, highest) + radii;
            }
            EE_EACH(j, 4) {
                const scalar *n = plane.normal;
                const real seen = n[0] * frame.m[0][j] + n[1] * frame.m[1][j] + n[2] * frame.m[2][j];
                if (!sample) controls[0][j] = EE_AT(seen, 0);
                EE_EACH(k, 4) {
                    const int l = k + 1 - sample;
                    if (0 <= l && l < EE_LANES) rises[k][j] = EE_AT(seen, l) - controls[0][j];
                }
            }
        }
        if (!moves) {
            const ee_witness nearest = {plane, radii - plane.gap, 0, 0, 0, 1, {0}};
            found = nearest;
            break;
        }

        scalar gaps[5];
        EE_EACH(k, 4) EE_EACH(j, 4) {
            scalar rise = 0;
            EE_EACH(s, 4) rise += to_controls[k][s] * rises[s][j];
            controls[k + 1][j] = controls[0][j] + rise;
        }
        ee_heights(second, controls, gaps);
        if (planes <= 0) {
            /* A search that failed must not make the start seem nearer than it is. */
            const scalar start = EE_MAX(gaps[0] - top, plane.most - radii - (scalar)1e-4);
            const scalar wide = EE_AT(pair->wide_margin, lane), braking = EE_AT(pair->braking, lane);
            const scalar braked = margin + EE_MIN(start - margin, braking) / 2;
            const scalar least = EE_MAX(wide, braked) + (scalar)(2 * EE_ROUNDING_M);
            if (is_face && !(start > 0)) continue;
            keeps_margin = start >= margin - (scalar)EE_ROUNDING_M;
            if (is_hull && !keeps_margin) return 0; /* Each leaf has its own start to keep. */
            floor = EE_MIN(start, least) - (scalar)EE_ROUNDING_M;
            follows = start < least ? 1 : braked > wide && start - margin < braking ? 0.5f : 0;
            within = EE_MAX(wide - start, 0);
        }
        EE_EACH(k, 5) gaps[k] = gaps[k] - top - floor;
        const scalar remainder = EE_AT(pair->remainder, lane) * span * (span * span) * (span * span);
        int holds = gaps[0] >= 0, control = 1;
        scalar depth = -EE_INFINITY, share = holds;
        EE_EACH(k, 4) {
            const scalar part = (scalar)(k + 1) / 4, own = -gaps[k + 1] / (time + span * part);
            const scalar proved = gaps[k + 1] - (k < 3) * remainder, root = part * gaps[0] / (gaps[0] - proved);
            control = own <= depth ? control : k + 1, depth = own <= depth ? depth : own;
            holds &= proved >= 0, share = proved >= 0 || !(share > 0) ? share : EE_MIN(share, root);
        }

        if (is_face && !(holds ? keeps_margin : depth > 0)) continue;
        if (has_advanced) {
            if (!holds) depth = EE_MAX(depth, (scalar)EE_ROUNDING_M);
            if (!(depth >= found.depth)) {
                found.plane = plane, found.depth = depth, found.time = time, found.control = control;
                found.follows = planes > 0 ? 0 : follows, found.within = within;
                EE_EACH(k, 4) if (k + 1 == control) EE_EACH(j, 3) found.control_normal[j] = controls[k + 1][j];
            }
            /* No other plane parts the end from a half-space. */
            if (holds || !(found.depth > worst) || (!first[EE_LEAF_COUNT] && gaps[4] < 0)) break;
        }
        if (is_face) continue;
        if (!holds && gaps[0] < (scalar)EE_HEADING_IN * (-gaps[1] - remainder)) break;
        share = (int)(256 * share) / (scalar)256;
        has_advanced = share >= (scalar)1 / 16;
        if (has_advanced) time += share * span, span = 1 - time;
        else if ((span /= 4) < (scalar)1 / 1024) break;
    }

    if (found.depth != found.depth) EE_AT(out[EE_CONTACT_DEPTH], lane) = EE_NO_DISTANCE_M;
    if (!(found.depth > worst)) return 1;
    if (is_hull && !is_at_vertex) return 0;
    if (moves == EE_ANY_PAIR) return EE_AT(out[EE_CONTACT_DEPTH], lane) = EE_NO_DISTANCE_M, 1;
    /* A pair that is excused from the margin counts as the nearest only when it touches. */
    if (moves || margin >= EE_AT(motion->margin, lane) || found.depth > 0)
        ee_report(world, pair, &shapes, &found, lane, out);
    return 1;
}

/* How much room a pair must have, all the way, for it to be no worse than the worst. */
EE_INLINE real ee_enough(const ee_pair *pair, real worst, int moves) {
    const real floor = ee_maximum(pair->wide_margin, pair->margin + pair->braking / 2);
    return moves ? floor + (scalar)EE_ROUNDING_M - worst : -worst;
}

/* Goes through the first part's leaves whose boxes come near that of the second part's sweep. */
EE_INLINE void ee_search_trees(
    const ee_world *world, const ee_motion *motion, ee_pair *pair, const real *lower,
    const real *upper, int moves, int lane, real *out
) {
    const scalar *first = ee_tree(world, &pair->first, lane), *second = ee_tree(world, &pair->second, lane);
    const int width = (int)first[EE_TREE_WIDTH];
    const scalar *leaves = second + EE_TREE_NODES + 6 * (2 * (int)second[EE_TREE_WIDTH] - 1);
    EE_ROLLED for (int node = 1; node;) {
        const scalar *box = first + EE_TREE_NODES + 6 * (node - 1);
        const real enough = ee_enough(pair, out[EE_CONTACT_DEPTH], moves) + pair->radii;
        int is_near = box[0] <= box[3];
        EE_EACH(i, 3) {
            const scalar scale = EE_AT(pair->first.scale[i], lane);
            is_near &= !(EE_AT(lower[i], lane) - box[3 + i] * scale > EE_AT(enough, lane));
            is_near &= !(box[i] * scale - EE_AT(upper[i], lane) > EE_AT(enough, lane));
        }
        if (is_near && node < width) {
            node *= 2;
            continue;
        }
        const int count = is_near ? (int)second[EE_TREE_LEAF_COUNT] : -1;
        EE_ROLLED for (int j = second[EE_TREE_HULL] ? -1 : 0; j < count; ++j) {
            const scalar *own = ee_record(world, first[EE_TREE_NODES + 6 * (2 * width - 1) + node - width]);
            const scalar *other = ee_record(world, j < 0 ? second[EE_TREE_HULL] : leaves[j]);
            if (ee_search_leaves(world, motion, pair, own, box, other, j < 0, moves, lane, out) && j < 0) break;
        }
        while (node & 1) node /= 2;
        node += node > 0;
    }
}

/* The gap along the shortest way between two capsules at the start, which also holds at the end. */
EE_INLINE real ee_capsule_gap(const real (*own)[3], const real (*ends)[2][3], int times) {
    real u[3], v[3], w[3], n[3];
    EE_EACH(i, 3) u[i] = ends[0][1][i] - ends[0][0][i], v[i] = own[1][i] - own[0][i], w[i] = ends[0][0][i] - own[0][i];
    const real uu = EE_DOT(u, u) + (scalar)1e-12, vv = EE_DOT(v, v) + (scalar)1e-12, uv = EE_DOT(u, v);
    const real uw = EE_DOT(u, w), vw = EE_DOT(v, w), zero = EE_REAL(0), one = EE_REAL(1);
    const real skew = ee_maximum(uu * vv - uv * uv, (scalar)1e-6 * uu * vv);
    real s = ee_minimum(ee_maximum((uv * vw - vv * uw) / skew, zero), one);
    const real t = ee_minimum(ee_maximum((uv * s + vw) / vv, zero), one);
    s = ee_minimum(ee_maximum((uv * t - uw) / uu, zero), one);
    EE_EACH(i, 3) n[i] = w[i] + s * u[i] - t * v[i];
    real lowest = EE_REAL(EE_INFINITY);
    EE_EACH(k, 2) if (k < times) EE_EACH(e, 2) lowest = ee_minimum(EE_DOT(n, ends[k][e]), lowest);
    return (lowest - ee_maximum(EE_DOT(n, own[0]), EE_DOT(n, own[1]))) / ee_sqrt(EE_DOT(n, n));
}

/* With `moves`, the worst pair of a motion; else the nearest at its start, as a negative depth. */
EE_OUTLINED void ee_search(
    const ee_world *world, const ee_motion *motion, real least, flag active, int moves, real *out
) {
    const scalar *group = ee_record(world, world->table[EE_HEADER_GROUPS]);
    const int times = moves ? 2 : 1;
    EE_EACH(i, EE_CONTACT_SIZE) out[i] = EE_REAL(i == EE_CONTACT_CONTROL);
    out[EE_CONTACT_DEPTH] = least;
    EE_ROLLED for (int groups = (int)world->table[EE_HEADER_GROUP_COUNT]; groups > 0; --groups, group += EE_GROUP_SIZE) {
        active = active & ee_less(out[EE_CONTACT_DEPTH], EE_REAL(EE_NO_DISTANCE_M));
        if (!ee_any(active)) return;
        ee_pair pair;
        ee_frame frames[2];
        ee_read_part(world, group[EE_GROUP_FIRST], &pair.first);
        frames[0] = frames[1] = ee_inverse(&pair.first.in_body);
        if (!pair.first.record[EE_PART_BODY]) { /* Most far obstacles are beyond the robot's reach. */
            const real need = moves ? motion->margin + world->table[EE_HEADER_REACH] * (motion->added + motion->braking) : EE_REAL(0);
            const real reach = need + world->table[EE_HEADER_REACH] + pair.first.radius - out[EE_CONTACT_DEPTH];
            real square = EE_REAL(0);
            EE_EACH(i, 3) {
                const real base = frames[0].m[i][3], scale = pair.first.scale[i];
                const real below = ee_bound(world, &pair.first, EE_TREE_LOWER + i) * scale - base;
                const real above = base - ee_bound(world, &pair.first, EE_TREE_UPPER + i) * scale;
                const real beyond = ee_maximum(ee_maximum(below, above), EE_REAL(0));
                square += beyond * beyond;
            }
            if (!ee_any(active & pair.first.is_present & ee_not(ee_less(reach, ee_sqrt(square))))) continue;
        }
        const scalar *record = ee_record(world, group[EE_GROUP_PAIRS]);
        EE_ROLLED for (int pairs = (int)group[EE_GROUP_PAIR_COUNT]; pairs > 0; --pairs, record += EE_PAIR_SIZE) {
            EE_EACH(k, 2) if (k < times)
                ee_walk(frames + k, ee_record(world, record[EE_PAIR_HOP]), motion, EE_REAL(k), EE_ALL_LANES);
            const flag is_excused = ee_less(EE_REAL(record[EE_PAIR_MOST]), motion->margin);
            pair.margin = ee_where(is_excused, EE_REAL(0), motion->margin);
            flag is_near = active & pair.first.is_present;
            is_near = is_near & ee_less_equal(EE_REAL(record[EE_PAIR_LEAST]), pair.margin);
            if (!ee_any(is_near)) continue;
            ee_read_part(world, record[EE_PAIR_SECOND], &pair.second);
            pair.radii = pair.first.radius + pair.second.radius;
            pair.path = ee_record(world, record[EE_PAIR_PATH]);
            pair.wide_margin = pair.margin + record[EE_PAIR_LEVER] * motion->added;
            pair.braking = record[EE_PAIR_LEVER] * motion->braking;

            /* No point strays further than `sag` from the line between its two ends. */
            real origin[3], lower[3], upper[3], own[2][3], ends[2][2][3];
            EE_EACH(i, 3) origin[i] = pair.second.in_body.m[i][3];
            const real *scale = pair.second.scale, size = ee_maximum(ee_maximum(scale[0], scale[1]), scale[2]);
            real reach = size * ee_bound(world, &pair.second, EE_TREE_REACH);
            if (EE_RARELY(pair.second.is_placed)) reach += ee_sqrt(EE_DOT(origin, origin));
            const real sag = moves ? ee_derivative(pair.path, motion, reach, 2) / 8 : EE_REAL(0);
            const real enough = ee_enough(&pair, out[EE_CONTACT_DEPTH], moves) + pair.radii;
            const real radius = size * ee_bound(world, &pair.second, EE_TREE_RADIUS) + sag;
            ee_frame placed[2];
            EE_EACH(k, 2) if (k < times) {
                placed[k] = frames[k];
                if (EE_RARELY(pair.second.is_placed)) placed[k] = ee_from_vertices(frames + k, &pair.second, EE_ALL_LANES);
            }
            EE_EACH(e, 2) {
                real end[3];
                EE_EACH(i, 3) end[i] = ee_bound(world, &pair.second, EE_TREE_START + 3 * e + i);
                EE_EACH(k, 2) if (k < times) EE_EACH(i, 3)
                    ends[k][e][i] = EE_DOT(placed[k].m[i], end) + placed[k].m[i][3];
            }
            real gap = EE_REAL(-EE_INFINITY), faces[2][3];
            EE_EACH(i, 3) {
                lower[i] = EE_REAL(EE_INFINITY), upper[i] = -lower[i];
                EE_EACH(k, 2) if (k < times) EE_EACH(e, 2) {
                    lower[i] = ee_minimum(ends[k][e][i] - radius, lower[i]);
                    upper[i] = ee_maximum(ends[k][e][i] + radius, upper[i]);
                }
                EE_EACH(e, 2) faces[e][i] = ee_bound(world, &pair.first, EE_TREE_LOWER + 3 * e + i) * pair.first.scale[i];
                gap = ee_maximum(ee_maximum(lower[i] - faces[1][i], faces[0][i] - upper[i]), gap);
            }
            is_near = is_near & pair.second.is_present & ee_not(ee_less(enough, gap));
            if (!ee_any(is_near)) continue;

            if (!pair.first.is_placed) {
                EE_EACH(e, 2) EE_EACH(i, 3) own[e][i] = ee_bound(world, &pair.first, EE_TREE_START + 3 * e + i);
                gap = ee_capsule_gap(own, ends, times) - radius - ee_bound(world, &pair.first, EE_TREE_RADIUS);
                is_near = is_near & ee_not(ee_less(enough, gap));
                if (!ee_any(is_near)) continue;
            }

            /* The second part's own box is tighter than its capsule where it has flat sides. */
            real middle[3], half[3];
            EE_EACH(i, 3) {
                const real low = ee_bound(world, &pair.second, EE_TREE_LOWER + i);
                half[i] = (ee_bound(world, &pair.second, EE_TREE_UPPER + i) - low) / 2;
                middle[i] = low + half[i];
            }
            EE_EACH(i, 3) {
                real low = EE_REAL(EE_INFINITY), high = -low;
                EE_EACH(k, 2) if (k < times) {
                    const real *row = placed[k].m[i], at = EE_DOT(row, middle) + row[3];
                    const real out_to = ee_abs(row[0]) * half[0] + ee_abs(row[1]) * half[1] + ee_abs(row[2]) * half[2] + sag;
                    low = ee_minimum(at - out_to, low), high = ee_maximum(at + out_to, high);
                }
                lower[i] = ee_maximum(lower[i], low), upper[i] = ee_minimum(upper[i], high);
                gap = ee_maximum(lower[i] - faces[1][i], faces[0][i] - upper[i]);
                is_near = is_near & ee_not(ee_less(enough, gap));
            }
            if (!ee_any(is_near)) continue;
            if (moves) pair.remainder = (scalar)EE_REMAINDER * ee_derivative(pair.path, motion, reach, 5);
            EE_ROLLED EE_EACH_LANE(lane) {
                if (!ee_lane(is_near, lane)) continue;
                if ((pair.has_samples = !moves))
                    EE_EACH(i, 3) EE_EACH(j, 4) pair.samples.m[i][j] = EE_OF(placed[0].m[i][j], lane);
                ee_search_trees(world, motion, &pair, lower, upper, moves, lane, out);
            }
        }
    }
}

/* A GPU keeps an array that is indexed by data on its stack, unless it fits in shared memory. */
#if !EE_LANES_IN_VECTORS && EE_JOINTS * (1 + EE_DOUBLE) < 20
__shared__ ee_motion ee_motions[EE_THREADS_PER_BLOCK];
#define EE_MOTION(name) ee_motion *const name = ee_motions + threadIdx.x;
#else
#define EE_MOTION(name) ee_motion name[1];
#endif

/* What a trace calls. Each takes its arguments end to end. */

EE_INLINE void ee_query_has_bad_numbers(const ee_world *world, flag in_use, const real *in, real *out) {
    out[0] = ee_has_bad_numbers(world);
}

EE_INLINE void ee_query_nearest(const ee_world *world, flag in_use, const real *in, real *out) {
    EE_MOTION(motion)
    EE_EACH(i, EE_JOINTS) motion->q[i] = in[i], motion->change[i] = EE_REAL(0);
    motion->margin = in[EE_JOINTS], motion->added = motion->braking = EE_REAL(0);
    ee_search(world, motion, -in[EE_JOINTS + 1], in_use, 0, out);
}

EE_INLINE void ee_query_is_clear(const ee_world *world, flag in_use, const real *in, real *out) {
    real found[EE_CONTACT_SIZE];
    EE_MOTION(motion)
    EE_EACH(i, EE_JOINTS) motion->q[i] = in[i], motion->change[i] = in[EE_JOINTS + i];
    motion->margin = in[2 * EE_JOINTS], motion->added = motion->braking = EE_REAL(0);
    ee_search(world, motion, EE_REAL(0), in_use, EE_ANY_PAIR, found);
    out[0] = ee_where(ee_less_equal(found[EE_CONTACT_DEPTH], EE_REAL(0)), EE_REAL(1), EE_REAL(0));
}

EE_INLINE void ee_query_contact(const ee_world *world, flag in_use, const real *in, real *out) {
    const real *others = in + 2 * EE_JOINTS;
    EE_MOTION(motion)
    EE_EACH(i, EE_JOINTS) motion->q[i] = in[i], motion->change[i] = in[EE_JOINTS + i];
    motion->margin = others[0], motion->added = others[1], motion->braking = others[2];
    ee_search(world, motion, others[3], in_use & ee_less(EE_REAL(0), others[4]), 1, out);
}

#define EE_QUERY(name, in, out) {                                                                 \
    const ee_input own = call->input[EE_NUMBERS];                                                 \
    ee_world world = {call->table, call->poses, {0}, call->pose_stride, own.column_stride};       \
    real in_use = EE_REAL(0);                                                                     \
    EE_EACH_LANE(lane) {                                                                          \
        world.numbers[lane] = own.data + EE_ROW_OF(lane) * own.row_stride;                        \
        EE_AT(in_use, lane) = EE_IS_IN_USE(lane);                                                 \
    }                                                                                             \
    ee_query_##name(&world, ee_less(EE_REAL(0), in_use), in, out);                                \
}
