// Usage: symbols RUNTIME DRIVER NVTX
// Binds the three libraries as the package does, optional symbols included, and
// prints the runtime's version or the first thing that is missing.
#include <dlfcn.h>
#include <stdio.h>

#include "shim.h"

int main(int argc, char **argv) {
	const char *(*bind[])(void *) = {ocu_bind_runtime, ocu_bind_driver, ocu_bind_nvtx};
	const char *optional[] = {"cudaMemcpyBatchAsync", "cuCtxRecordEvent", NULL};
	for (int i = 0; i < 3 && i + 1 < argc; i++) {
		char why[512];
		void *lib = ocu_dlopen(argv[i + 1], 0, why, sizeof why);
		const char *missing = lib ? bind[i](lib) : why;
		if (!missing && optional[i] && !dlsym(lib, optional[i])) missing = optional[i];
		if (missing) return printf("missing: %s", missing);
	}
	printf("%d", (int)ocu_runtime_version().value);
	return 0;
}
