// An old loader refuses a driver that lacks any of its tables, even an empty one.
#include "sim.h"

TABLE(zeGetDeviceExp) TABLE(zeGetCommandQueue) TABLE(zeGetImage) TABLE(zeGetImageExp) TABLE(zeGetFence)
TABLE(zeGetEventExp) TABLE(zeGetModule) TABLE(zeGetModuleBuildLog) TABLE(zeGetKernel) TABLE(zeGetKernelExp)
TABLE(zeGetSampler) TABLE(zeGetPhysicalMem) TABLE(zeGetVirtualMem) TABLE(zeGetFabricVertexExp)
TABLE(zeGetFabricEdgeExp) TABLE(zesGetScheduler) TABLE(zesGetPerformanceFactor) TABLE(zesGetPower)
TABLE(zesGetFrequency) TABLE(zesGetEngine) TABLE(zesGetStandby) TABLE(zesGetFirmware) TABLE(zesGetFabricPort)
TABLE(zesGetTemperature) TABLE(zesGetPsu) TABLE(zesGetFan) TABLE(zesGetLed) TABLE(zesGetRas) TABLE(zesGetDiagnostics)
TABLE(zetGetDevice) TABLE(zetGetContext) TABLE(zetGetCommandList) TABLE(zetGetModule) TABLE(zetGetKernel)
TABLE(zetGetMetricGroup) TABLE(zetGetMetricGroupExp) TABLE(zetGetMetric) TABLE(zetGetMetricStreamer)
TABLE(zetGetMetricQueryPool) TABLE(zetGetMetricQuery) TABLE(zetGetTracerExp) TABLE(zetGetDebug)
