/* A call, from its arguments to the stream. Nothing is launched until every launch is known to be sound. */

static int rw_start(rw_call *call, const rw_given *given) {
    call->status = call->step_count = call->argument_count = 0;
    call->workspace_bytes = call->argument_bytes = 0;
    return given ? rw_bind(call, given) : ROCKWISE_BAD_POINTER;
}

/* Finds the first variant whose guards all hold, and lays out its workspaces. */
static int rw_choose(rw_call *call, rw_place **place, int *index) {
    RW_TRY(rw_find_place(place));
    call->multiprocessors = (*place)->device.multiprocessors;
    for (*index = 0; *index < RW_VARIANTS; ++*index) {
        int is_accepted = rw_variants[*index].accepts(call);
        RW_TRY(call->status);
        if (is_accepted) {
            rw_variants[*index].add_workspaces(call);
            return call->status;
        }
    }
    return ROCKWISE_NO_VARIANT;
}

static int rw_measure(const rw_given *given, size_t *bytes) {
    rw_call call;
    rw_place *place;
    int index;
    if (!bytes) return ROCKWISE_BAD_POINTER;
    *bytes = 0;
    RW_TRY(rw_start(&call, given));
    if (rw_writes_nothing(call.arrays, RW_OPERANDS)) return ROCKWISE_OK;
    RW_TRY(rw_choose(&call, &place, &index));
    *bytes = (size_t)call.workspace_bytes;
    return ROCKWISE_OK;
}

static int rw_run_in(void *workspace, rw_call *call, const rw_variant *variant, rw_function *functions, rw_stream on) {
    for (int at = 0; at < variant->workspace_count; at++)
        call->arrays[RW_OPERANDS + at].address += (uintptr_t)workspace;
    variant->add_steps(call);
    RW_TRY(call->status);
    for (rw_step *step = call->steps; step < call->steps + call->step_count; step++)
        if (!rw_fits_grid(&variant->launches[step->launch], step)) return ROCKWISE_TOO_LARGE;
    if (variant->is_zeroed) RW_TRY(rw_zero(workspace, (size_t)call->workspace_bytes, on));
    for (rw_step *step = call->steps; step < call->steps + call->step_count; step++)
        RW_TRY(rw_enqueue(functions[step->launch], &variant->launches[step->launch], step, on));
    return ROCKWISE_OK;
}

static int rw_run(const rw_given *given, rw_stream stream) {
    rw_call call;
    rw_place *place;
    void *workspace;
    int index, mode, status;
    RW_TRY(rw_start(&call, given));
    if (rw_writes_nothing(call.arrays, RW_OPERANDS)) return ROCKWISE_OK;
    RW_TRY(rw_check_addresses(call.arrays, RW_OPERANDS));
    RW_TRY(rw_choose(&call, &place, &index));
    if ((workspace = given->workspace) && call.workspace_bytes) {
        int is_aligned = (uintptr_t)workspace % RW_WORKSPACE_ALIGNMENT == 0;
        if (!is_aligned || given->workspace_bytes < (size_t)call.workspace_bytes) return ROCKWISE_BAD_WORKSPACE;
    }
    RW_TRY(rw_load_variant(place, index));
    if (workspace || !call.workspace_bytes)
        return rw_run_in(workspace, &call, &rw_variants[index], place->functions[index], stream);
    mode = rw_relax_capture();
    if (!(status = rw_allocate(&workspace, (size_t)call.workspace_bytes, stream))) {
        status = rw_run_in(workspace, &call, &rw_variants[index], place->functions[index], stream);
        rw_fail(&status, rw_free(workspace, stream));
    }
    rw_restore_capture(mode);
    return status;
}

static const char *rw_explain(int status) {
    const char *text = status > 0 ? rw_driver_error(status) : rw_own_error(status);
    return text ? text : "unknown error";
}
