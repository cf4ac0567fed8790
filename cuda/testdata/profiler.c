// A profiler that attaches to NVTX as Nsight does, and prints the ranges it sees.
#include <stdio.h>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static nvtxRangeId_t start(const char *name) {
	fprintf(stderr, "start %s\n", name);
	return 42;
}

static void end(nvtxRangeId_t id) { fprintf(stderr, "end %d\n", (int)id); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
	const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
	NvtxFunctionTable table;
	unsigned size;
	if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
	*table[NVTX_CBID_CORE_RangeStartA] = (NvtxFunctionPointer)start;
	*table[NVTX_CBID_CORE_RangeEnd] = (NvtxFunctionPointer)end;
	return 1;
}
