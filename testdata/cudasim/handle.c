// A handle is a slot and its generation, so that a stale one is recognised.
#include "sim.h"

static struct {
	void *object;
	uint32_t kind, generation;
} *slots;
static size_t slot_count, first_free;

uintptr_t new_handle(void *object, uint32_t kind) {
	while (first_free < slot_count && slots[first_free].object) first_free++;
	if (first_free == slot_count) {
		slots = realloc(slots, ++slot_count * sizeof *slots);
		slots[first_free].generation = 0;
	}
	slots[first_free].object = object;
	slots[first_free].kind = kind;
	return (uintptr_t)++slots[first_free].generation << 32 | first_free << 4;
}

void *lookup(const void *handle, uint32_t kind) {
	size_t i = (uint32_t)(uintptr_t)handle >> 4;
	return i < slot_count && slots[i].kind == kind && slots[i].generation == (uintptr_t)handle >> 32 ? slots[i].object : NULL;
}

void drop_handle(const void *handle) {
	size_t i = (uint32_t)(uintptr_t)handle >> 4;
	slots[i].object = NULL;
	if (i < first_free) first_free = i;
}
