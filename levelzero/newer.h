// What the binding uses beyond the 1.4 headers, declared under our own names so
// that it builds against any version. A build against headers of 1.14 or later
// checks each declaration against the vendor's.
#ifndef OZ_NEWER_H
#define OZ_NEWER_H

#include <level_zero/ze_api.h>
#include <level_zero/zes_api.h>
#include <stddef.h>

#define OZ_QUEUE_IN_ORDER 0x2
#define OZ_INIT_GPU 0x1
#define OZ_STYPE_INIT 0x00020021
#define OZ_STYPE_MEMMAP 0x00020037
#define OZ_STYPE_RELAXED 0x10016 // its descriptor is laid out as the experimental one

typedef struct {
	ze_structure_type_t stype;
	const void *pNext;
	uint32_t flags;
} oz_init_desc;

typedef struct {
	ze_structure_type_t stype;
	const void *pNext;
	void *pSystemMemory;
	uint64_t size;
} oz_memmap_desc;

typedef struct {
	uint8_t id[16];
} oz_uuid;

// Each entry point with its parameters. The two struct types are left open, so
// that the checks below can put the vendor's in their place.
#define OZ_NEWER(X, init_desc, uuid) \
	X(zeInitDrivers, uint32_t *, ze_driver_handle_t *, init_desc *) \
	X(zeDeviceSynchronize, ze_device_handle_t) \
	X(zeCommandListHostSynchronize, ze_command_list_handle_t, uint64_t) \
	X(zeCommandListIsImmediate, ze_command_list_handle_t, ze_bool_t *) \
	X(zeCommandListGetContextHandle, ze_command_list_handle_t, ze_context_handle_t *) \
	X(zeCommandListGetDeviceHandle, ze_command_list_handle_t, ze_device_handle_t *) \
	X(zesInit, uint32_t) \
	X(zesDriverGet, uint32_t *, zes_driver_handle_t *) \
	X(zesDriverGetDeviceByUuidExp, zes_driver_handle_t, uuid, zes_device_handle_t *, ze_bool_t *, uint32_t *)

// Intel's driver gives these out by name. No header of the loader has them.
typedef ze_result_t (*oz_import_fn)(ze_driver_handle_t, void *, size_t);
typedef ze_result_t (*oz_release_fn)(ze_driver_handle_t, void *);
typedef ze_result_t (*oz_base_fn)(ze_driver_handle_t, void *, void **);

#ifdef ZE_EXTERNAL_MEMORY_MAPPING_EXT_NAME
#define OZ_CHECKED 1
#define OZ_SAME_CALL(name, ...) \
	_Static_assert(__builtin_types_compatible_p(__typeof__(name), ze_result_t(__VA_ARGS__)), #name);
#define OZ_SAME_FIELD(ours, theirs, field) \
	_Static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, field) == offsetof(theirs, field) && \
		__builtin_types_compatible_p(__typeof__(((ours *)0)->field), __typeof__(((theirs *)0)->field)), #theirs "." #field);
OZ_NEWER(OZ_SAME_CALL, ze_init_driver_type_desc_t, zes_uuid_t)
OZ_SAME_FIELD(oz_init_desc, ze_init_driver_type_desc_t, stype)
OZ_SAME_FIELD(oz_init_desc, ze_init_driver_type_desc_t, pNext)
OZ_SAME_FIELD(oz_init_desc, ze_init_driver_type_desc_t, flags)
OZ_SAME_FIELD(oz_memmap_desc, ze_external_memmap_sysmem_ext_desc_t, stype)
OZ_SAME_FIELD(oz_memmap_desc, ze_external_memmap_sysmem_ext_desc_t, pNext)
OZ_SAME_FIELD(oz_memmap_desc, ze_external_memmap_sysmem_ext_desc_t, pSystemMemory)
OZ_SAME_FIELD(oz_memmap_desc, ze_external_memmap_sysmem_ext_desc_t, size)
OZ_SAME_FIELD(oz_uuid, zes_uuid_t, id)
_Static_assert(OZ_QUEUE_IN_ORDER == ZE_COMMAND_QUEUE_FLAG_IN_ORDER, "OZ_QUEUE_IN_ORDER");
_Static_assert(OZ_INIT_GPU == ZE_INIT_DRIVER_TYPE_FLAG_GPU, "OZ_INIT_GPU");
_Static_assert(OZ_STYPE_INIT == ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC, "OZ_STYPE_INIT");
_Static_assert(OZ_STYPE_MEMMAP == ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC, "OZ_STYPE_MEMMAP");
#endif

#ifdef ZE_RELAXED_ALLOCATION_LIMITS_EXT_NAME
OZ_SAME_FIELD(ze_relaxed_allocation_limits_exp_desc_t, ze_relaxed_allocation_limits_ext_desc_t, flags)
_Static_assert((int)ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE == (int)ZE_RELAXED_ALLOCATION_LIMITS_EXT_FLAG_MAX_SIZE, "MAX_SIZE");
_Static_assert(OZ_STYPE_RELAXED == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXT_DESC, "OZ_STYPE_RELAXED");
#endif

#endif
