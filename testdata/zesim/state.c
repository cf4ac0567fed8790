// Objects, counters, injected faults and the log of misuse.
#include "sim.h"

#include <stdio.h>
#include <sys/mman.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
bool lost;

bool is_old(void) {
	static atomic_int known; // the loader has the answer of its first question in its tables
	if (!known) {
		const char *mode = getenv("OFFSTAGE_ZESIM");
		known = mode && !strcmp(mode, "old") ? 1 : 2;
	}
	return known == 1;
}

bool omitted(const char *name) {
	size_t n = strlen(name);
	const char *list = getenv("ZESIM_OMIT");
	for (const char *p = list; p && (p = strstr(p, name)); p += n)
		if ((p == list || p[-1] == ',') && (!p[n] || p[n] == ',')) return true;
	return false;
}

static entry entries[256];
static size_t entry_count;

entry *entry_for(const char *name) {
	for (size_t i = 0; i < entry_count; i++)
		if (!strcmp(entries[i].name, name)) return &entries[i];
	if (entry_count == sizeof entries / sizeof *entries) abort();
	entry *e = &entries[entry_count++];
	snprintf(e->name, sizeof e->name, "%s", name);
	return e;
}

static ze_result_t tick(entry *e) {
	e->count++;
	if (e->failures == 0 || e->skip-- > 0) return OK;
	e->failures--;
	entry_for("injected")->count++;
	return e->code;
}

ze_result_t enter(entry **cached, const char *name, bool needs_device) {
	static entry *any;
	if (!any) any = entry_for("*");
	if (!*cached) *cached = entry_for(name);
	ze_result_t r = tick(*cached);
	// A release that fails can only leak, so "*" leaves those alone.
	if (r == OK && !strstr(name, "Destroy") && !strstr(name, "Free") && !strstr(name, "Release")) r = tick(any);
	if (r == ERR(DEVICE_LOST)) lost = true;
	if (lost) discard_commands(); // no thread hears of the loss while a copy still runs
	return r == OK && lost && needs_device ? ERR(DEVICE_LOST) : r;
}

static char log_text[2048];

ze_result_t misuse(const char *call, const char *what, ze_result_t code) {
	char line[256];
	snprintf(line, sizeof line, "%s: %s\n", call, what);
	if (!strstr(log_text, line) && strlen(log_text) + strlen(line) < sizeof log_text) strcat(log_text, line);
	return code;
}

enum { MAX_OBJECTS = 1 << 22 };
static object *objects;
static atomic_size_t object_count;
static const char *const plural[] = {"", "drivers", "devices", "contexts", "lists", "pools", "events"};

object *create(kind k) {
	if (!objects) objects = mmap(NULL, MAX_OBJECTS * sizeof *objects, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (objects == MAP_FAILED || object_count == MAX_OBJECTS) abort();
	object *o = &objects[object_count++];
	o->kind = k;
	entry_for(plural[k])->count++;
	return o;
}

void destroy(object *o) {
	entry_for(plural[o->kind])->count--;
	o->kind = DEAD;
}

bool is(const void *handle, kind k) {
	uintptr_t offset = (uintptr_t)handle - (uintptr_t)objects;
	return offset < object_count * sizeof *objects && offset % sizeof *objects == 0 && ((const object *)handle)->kind == k;
}

CONTROL(zesimCount) {
	LOCK;
	return entry_for(text)->count;
}

// The call named text fails b times with the code c, after a successes.
CONTROL(zesimFail) {
	LOCK;
	entry *e = entry_for(text);
	e->skip = a, e->failures = b, e->code = c;
	return 0;
}

CONTROL(zesimDrop) {
	LOCK;
	entry_for(text)->dropped = true;
	return 0;
}

CONTROL(zesimLose) {
	LOCK;
	lost = true;
	discard_commands();
	return 0;
}

CONTROL(zesimHeal) {
	LOCK;
	lost = false;
	for (size_t i = 0; i < entry_count; i++) entries[i].failures = 0, entries[i].dropped = false;
	return 0;
}

// Moves the log into text, which has room for a bytes, and returns its length.
CONTROL(zesimMisuse) {
	LOCK;
	snprintf(text, a, "%s", log_text);
	log_text[0] = 0;
	return strlen(text);
}
