/* What is loaded where. Each variant loads at its first use in a place, under one lock. */

#include <pthread.h>

typedef struct rw_place {
    struct rw_place *next;
    unsigned long long id;
    rw_device device;
    rw_module modules[RW_VARIANTS];
    rw_function functions[RW_VARIANTS][RW_MOST_LAUNCHES];
} rw_place;

static pthread_mutex_t rw_lock = PTHREAD_MUTEX_INITIALIZER;
static rw_place *rw_places;

/* The link that holds this place, or the null one at the end of the list. */
static rw_place **rw_link_to(unsigned long long id) {
    rw_place **link = &rw_places;
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

static int rw_add_place(rw_place **link, unsigned long long id) {
    rw_device device;
    RW_TRY(rw_open_device(&device));
    if (!(*link = (rw_place *)calloc(1, sizeof **link))) return RW_OUT_OF_MEMORY;
    (*link)->id = id;
    (*link)->device = device;
    return ROCKWISE_OK;
}

static int rw_find_place(rw_place **place) {
    unsigned long long id = 0;
    rw_place **link;
    int status;
    RW_TRY(rw_current_place(&id));
    pthread_mutex_lock(&rw_lock);
    link = rw_link_to(id);
    status = *link ? 0 : rw_add_place(link, id);
    *place = *link;
    pthread_mutex_unlock(&rw_lock);
    return status;
}

static int rw_open_variant(rw_place *place, int index) {
    const rw_variant *variant = &rw_variants[index];
    rw_module module;
    int status = 0;
    RW_TRY(rw_open_module(&module, &place->device, variant));
    for (int at = 0; at < variant->launch_count && !status; at++)
        status = rw_find_function(&place->functions[index][at], module, &variant->launches[at]);
    if (status) rw_close_module(module);
    else place->modules[index] = module;
    return status;
}

static int rw_load_variant(rw_place *place, int index) {
    int status = 0;
    pthread_mutex_lock(&rw_lock);
    if (!place->modules[index]) {
        int mode = rw_relax_capture();
        status = rw_open_variant(place, index);
        rw_restore_capture(mode);
    }
    pthread_mutex_unlock(&rw_lock);
    return status;
}

static int rw_load_all(void) {
    rw_place *place;
    RW_TRY(rw_find_place(&place));
    for (int index = 0; index < RW_VARIANTS; index++) RW_TRY(rw_load_variant(place, index));
    return ROCKWISE_OK;
}

static int rw_unload_all(void) {
    unsigned long long id = 0;
    rw_place *place, **link;
    int status;
    RW_TRY(rw_current_place(&id));
    pthread_mutex_lock(&rw_lock);
    link = rw_link_to(id);
    if ((place = *link)) *link = place->next;
    pthread_mutex_unlock(&rw_lock);
    if (!place) return ROCKWISE_OK;
    status = rw_synchronize(); /* The code may still be running. */
    for (int index = 0; index < RW_VARIANTS; index++)
        if (place->modules[index]) rw_fail(&status, rw_close_module(place->modules[index]));
    free(place);
    return status;
}
