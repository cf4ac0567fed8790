// Events and their pools.
#include "queue.h"

static ze_result_t sim_zeEventPoolCreate(object *c, const ze_event_pool_desc_t *desc, uint32_t n, object **devices, object **out) {
	ENTER;
	HANDLE(c, CONTEXT);
	STYPE(desc, ZE_STRUCTURE_TYPE_EVENT_POOL_DESC);
	REQUIRE(n == 1, "the pool would touch more than one device");
	HANDLE(devices[0], DEVICE);
	REQUIRE(reaches(c->device, devices[0]), "the device is not in the context");
	object *p = *out = create(POOL);
	p->context = c, p->device = devices[0], p->slots = desc->count, p->taken = calloc(desc->count, sizeof *p->taken);
	p->host_visible = desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
	c->children++;
	return OK;
}

static ze_result_t sim_zeEventPoolDestroy(object *p) {
	ENTER_ANYWAY;
	HANDLE(p, POOL);
	REQUIRE(p->children == 0, "the pool still has events");
	free(p->taken);
	p->context->children--;
	destroy(p);
	return OK;
}

static ze_result_t sim_zeEventCreate(object *p, const ze_event_desc_t *desc, object **out) {
	EXCLUSIVE(p, POOL);
	ENTER;
	ALONE;
	HANDLE(p, POOL);
	STYPE(desc, ZE_STRUCTURE_TYPE_EVENT_DESC);
	REQUIRE(desc->index < p->slots && !p->taken[desc->index], "the index is taken, or beyond the pool");
	object *e = *out = create(EVENT);
	e->context = p->context, e->device = p->device, e->pool = p, e->index = desc->index;
	e->host_visible = p->host_visible && desc->signal & ZE_EVENT_SCOPE_FLAG_HOST;
	p->taken[e->index] = true;
	p->children++;
	return OK;
}

static ze_result_t sim_zeEventDestroy(object *e) {
	ENTER_ANYWAY;
	HANDLE(e, EVENT);
	REQUIRE(!e->setters && !e->waiters, "a queued command still refers to the event");
	e->pool->taken[e->index] = false;
	e->pool->children--;
	destroy(e);
	return OK;
}

// On a lost device, the old driver goes on saying "not ready".
static ze_result_t sim_zeEventHostSynchronize(object *e, uint64_t timeout) {
	ENTER_IF(!is_old());
	HANDLE(e, EVENT);
	REQUIRE(timeout == 0, "a wait in the driver spins a core");
	REQUIRE(e->host_visible, "the event's pool or signal scope hides it from the host");
	return e->set ? OK : ZE_RESULT_NOT_READY;
}

static ze_result_t sim_zeEventHostReset(object *e) {
	ENTER;
	HANDLE(e, EVENT);
	REQUIRE(!e->setters && !e->waiters, "a queued command still refers to the event");
	e->set = false;
	return OK;
}

TABLE(zeGetEventPool, SLOT(0, 0, zeEventPoolCreate); SLOT(1, 0, zeEventPoolDestroy))
TABLE(zeGetEvent, SLOT(0, 0, zeEventCreate); SLOT(1, 0, zeEventDestroy); SLOT(3, 0, zeEventHostSynchronize); SLOT(5, 0, zeEventHostReset))
