/* The variants as data, and a call as it turns into launches. */

enum { RW_WORKSPACE_ALIGNMENT = 256 };

typedef struct {
    const char *entry;
    unsigned block[3], shared_bytes;
    int entry_shared_bytes; /* The most that any launch of this entry point has. */
    int starts_early;
} rw_launch_shape;

/* One launch of this call, with its arguments in one buffer, each at its natural alignment. */
typedef struct {
    int launch, count;
    unsigned grid[3];
    size_t bytes;
    unsigned char *buffer;
    void **arguments;
} rw_step;

typedef struct {
    int status, step_count, argument_count;
    size_t argument_bytes;
    rw_int multiprocessors, workspace_bytes;
    rw_int numbers[RW_MOST_NUMBERS]; /* Sizes, then scalars. */
    rw_array arrays[RW_OPERANDS + RW_MOST_WORKSPACES];
    rw_step steps[RW_MOST_LAUNCHES];
    void *arguments[RW_MOST_ARGUMENTS];
    unsigned char buffer[RW_MOST_ARGUMENT_BYTES];
} rw_call;

typedef struct {
    const unsigned char *binary, *ptx; /* Either may be null. */
    int (*accepts)(rw_call *);
    void (*add_workspaces)(rw_call *);
    void (*add_steps)(rw_call *);
    int workspace_count, is_zeroed, launch_count;
    const rw_launch_shape *launches;
} rw_variant;

/* Its address is an offset, until the memory is known. */
RW_HELPER void rw_add_workspace(rw_call *call, int index, rw_int bytes) {
    rw_array *array = &call->arrays[index];
    rw_int end;
    array->span = rw_max(bytes, 1);
    array->strides[0] = array->span > 1;
    array->address = call->workspace_bytes;
    end = array->address + rw_ceil_div(&call->status, array->span, RW_WORKSPACE_ALIGNMENT) * RW_WORKSPACE_ALIGNMENT;
    call->workspace_bytes = rw_within(&call->status, end, 0, INT64_MAX);
}

/* Gives 0 for an empty grid, whose arguments must not be evaluated: they may divide by zero. */
static int rw_add_step(rw_call *call, int launch, rw_int x, rw_int y, rw_int z) {
    rw_step *step = &call->steps[call->step_count];
    if (!x || !y || !z) return 0;
    call->step_count++;
    step->launch = launch;
    step->grid[0] = (unsigned)rw_within(&call->status, x, 1, INT32_MAX);
    step->grid[1] = (unsigned)rw_within(&call->status, y, 1, 65535);
    step->grid[2] = (unsigned)rw_within(&call->status, z, 1, 65535);
    step->count = 0;
    step->bytes = 0;
    step->buffer = call->buffer + call->argument_bytes;
    step->arguments = call->arguments + call->argument_count;
    return 1;
}

static void rw_pass(rw_call *call, const void *value, size_t bytes) {
    rw_step *step = &call->steps[call->step_count - 1];
    size_t padding = (0 - step->bytes) % (bytes < 64 ? bytes : 64);
    memset(step->buffer + step->bytes, 0, padding);
    step->arguments[step->count++] = memcpy(step->buffer + step->bytes + padding, value, bytes);
    step->bytes += padding + bytes;
    call->argument_bytes += padding + bytes;
    call->argument_count++;
}

/* It may be signed or unsigned. Hosts of these GPUs are little-endian, so its first bytes are the value. */
RW_HELPER void rw_pass_integer(rw_call *call, int bits, rw_int value) {
    rw_int half = (rw_int)1 << (bits - 1);
    uint64_t word = (uint64_t)rw_within(&call->status, value, -half, 2 * half - 1);
    rw_pass(call, &word, (size_t)bits / 8);
}
