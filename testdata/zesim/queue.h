// What the lists, the events and the engine share.
#ifndef ZESIM_QUEUE_H
#define ZESIM_QUEUE_H

#include "sim.h"

// A command is a copy, or a barrier if it has no rows.
typedef struct command {
	struct command *previous, *next;
	int64_t serial, due;
	bool running;
	object *sets, *awaits;
	char *dst, *src;
	size_t width, rows, dst_pitch, src_pitch;
	allocation *uses[2];
} command;

extern object *lists;

void enqueue(object *list, command);

// EXCLUSIVE comes before ENTER, in a call that the specification forbids on two
// threads at once for one handle. ALONE comes after, and refuses the second.
static inline void depart(object **o) {
	if (*o) (*o)->callers--;
}
#define EXCLUSIVE(handle, of) \
	object *exclusive __attribute__((cleanup(depart))) = is(handle, of) ? handle : NULL; \
	bool crowded = exclusive && exclusive->callers++ > 0
#define ALONE REQUIRE(!crowded, "called on two threads at once for one handle")

#endif
