/* The baseline: cuDNN's own entry point, called from C. Returns the first failing status, or 0. */

typedef int (*backend_execute)(void *handle, void *plan, void *pack);

int repeat(backend_execute execute, void *handle, void *plan, void *pack, int calls) {
    for (int call = 0; call < calls; call++) {
        int status = execute(handle, plan, pack);
        if (status != 0) return status;
    }
    return 0;
}
