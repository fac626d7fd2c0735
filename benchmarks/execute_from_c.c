/* The baseline: cuDNN's own entry point, called from C. Returns the first failing status, or 0. */

typedef int (*backend_execute)(void *handle, void *plan, void *pack);

int repeat(backend_execute execute, void *handle, void *plan, void *pack, int calls) {
    for (int call = 0; call < calls; call++) {
        int status = execute(handle, plan, pack);
        if (status != 0) return status;
    }
    return 0;
}

/* The same with a new variant pack for each call, as a caller whose arrays change must make. */

struct calls {
    int (*create)(int kind, void **pack);
    int (*set)(void *pack, int name, int type, long count, const void *values);
    int (*finalize)(void *pack);
    backend_execute execute;
    int (*destroy)(void *pack);
};

/* The values of cuDNN's enums, which the caller takes from the bindings. */
struct names {
    long variant_pack, unique_ids, data_pointers, workspace, int64, pointer;
};

int repeat_with_new_packs(const struct calls *cudnn, const struct names *is, void *handle, void *plan, long count,
                          const long *ids, void *const *pointers, void *workspace, int calls) {
    for (int call = 0; call < calls; call++) {
        void *pack;
        int status = cudnn->create(is->variant_pack, &pack);
        if (status != 0) return status;
        status = cudnn->set(pack, is->unique_ids, is->int64, count, ids);
        if (status == 0) status = cudnn->set(pack, is->data_pointers, is->pointer, count, pointers);
        if (status == 0) status = cudnn->set(pack, is->workspace, is->pointer, 1, &workspace);
        if (status == 0) status = cudnn->finalize(pack);
        if (status == 0) status = cudnn->execute(handle, plan, pack);
        cudnn->destroy(pack);
        if (status != 0) return status;
    }
    return 0;
}
