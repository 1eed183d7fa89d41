// Four NPUs whose memory is the host's and whose streams finish at once, the classes of the ATB
// library, and the way into bridge.py. build.py adds the names that only lead there.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <ATen/record_function.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kChips = 4;
constexpr size_t kMemory = 512ul << 20;
constexpr int kBadDevice = 107001, kNoContext = 107002, kNoMemory = 207001;
constexpr int kPinned = 0, kUnregistered = 2;

struct Block { size_t size; int file; };
// Never destroyed: torch_npu frees memory after this library's statics have gone.
auto& blocks = *new std::map<void*, Block>;
auto& pinned = *new std::map<char*, size_t>;
auto& mapped = *new std::map<void*, size_t>;
std::mutex lock;
size_t used = 0;
thread_local int device = -1;

std::vector<int> visible() {
  std::vector<int> found;
  const char* text = getenv("ASCEND_RT_VISIBLE_DEVICES");
  for (char* at = const_cast<char*>(text ? text : "0,1,2,3"); isdigit(*at); at += *at == ',') {
    int chip = strtol(at, &at, 10);
    if (chip >= kChips) break;
    found.push_back(chip);
  }
  return found;
}

// The torch operators that this thread is inside of, outermost first.
thread_local std::vector<std::string> operators;
const auto watching = at::addGlobalCallback(at::RecordFunctionCallback(
    [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      operators.push_back(call.name());
      return nullptr;
    },
    [](const at::RecordFunction&, at::ObserverContext*) {
      if (!operators.empty()) operators.pop_back();
    }).scopes({at::RecordScope::FUNCTION}));

}  // namespace

extern "C" {

// graphs.py sets the first two: the graph being captured, and whether work must go through it.
long capturing = 0, deferring = 0, copies = 0;

// x86-64 passes six integers and eight floats in registers, and the rest on the stack.
struct Stack { long words[58]; };

long enter(const char* name, const long* integers, const double* floats, const Stack* stack) {
  if (!Py_IsInitialized()) return 0;
  long words[64] = {};
  memcpy(words, integers, 6 * sizeof(long));
  if (stack) memcpy(words + 6, stack, sizeof(Stack));
  std::string inside;
  for (auto& each : operators) inside += each + " ";
  at::RecordFunctionGuard unwatched(false);
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject* bridge = PyImport_ImportModule("cann.bridge");
  PyObject* result = !bridge ? nullptr : PyObject_CallMethod(
      bridge, "enter", "ssy#y#", name, inside.c_str(), words, sizeof words, floats, floats ? 64l : 0l);
  if (!result) PyErr_Print(), abort();
  long status = PyLong_AsLong(result);
  Py_DECREF(result), Py_DECREF(bridge);
  PyGILState_Release(state);
  return status;
}

static int tell(const char* name, const void* a = 0, const void* b = 0, const void* c = 0) {
  long integers[6] = {(long)a, (long)b, (long)c};
  return enter(name, integers, nullptr, nullptr);
}

int drvGetDevNum(int* count) { return *count = kChips, 0; }
int aclrtGetDeviceCount(uint32_t* count) { return *count = visible().size(), 0; }
int aclrtSetDevice(int index) { return index < (int)visible().size() ? device = index, 0 : kBadDevice; }
int aclrtGetDevice(int* index) { return device < 0 ? kNoContext : (*index = device, 0); }
int aclrtGetCurrentContext(long* context) { return device < 0 ? kNoContext : (*context = 1 + device, 0); }
int aclrtSetCurrentContext(long context) { return device = context - 1, 0; }
int aclrtGetLogicDevIdByUserDevId(int index, int* chip) { return *chip = visible().at(index), 0; }
int aclrtDeviceGetUuid(int index, char* uuid) { return memset(uuid, visible().at(index), 16), 0; }
int aclrtDeviceGetBareTgid(int* pid) { return *pid = getpid(), 0; }
int aclGetDeviceCapability(uint32_t, int, int64_t* value) { return *value = 20, 0; }
const char* aclrtGetSocName() { return getenv("CANN_SOC"); }
int aclsysGetCANNVersion(int, char* text) { return strcpy(text, "9.1.0"), 0; }
int aclsysGetVersionStr(char*, char* text) { return aclsysGetCANNVersion(0, text); }
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char* text, size_t) { return strcpy(text, "disable"), 0; }

// Each allocation is a file, which another process can open. It starts as NaNs.
int aclrtMalloc(void** address, size_t size, int) {
  std::lock_guard<std::mutex> held(lock);
  int file = memfd_create("npu", MFD_CLOEXEC);
  if (used + size > kMemory || ftruncate(file, size)) return close(file), kNoMemory;
  *address = memset(mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), 0xff, size);
  blocks[*address] = {size, file};
  return used += size, 0;
}
int aclrtMallocAlign32(void** address, size_t size, int policy) { return aclrtMalloc(address, size, policy); }
int aclrtFree(void* address) {
  std::lock_guard<std::mutex> held(lock);
  Block block = blocks.extract(address).mapped();
  return used -= block.size, munmap(address, block.size), close(block.file);
}
// Expandable segments: addresses and memory are asked for separately.
static void* map(void* at, size_t size, int access) {
  return mmap(at, size, access, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}
int aclrtReserveMemAddress(void** address, size_t size) { return *address = map(0, size, PROT_NONE), 0; }
int aclrtMallocPhysical(size_t** handle, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  return used + size > kMemory ? kNoMemory : (*handle = new size_t(size), used += size, 0);
}
int aclrtFreePhysical(size_t* handle) {
  std::lock_guard<std::mutex> held(lock);
  return used -= *handle, delete handle, 0;
}
int aclrtMapMem(void* address, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  return memset(map(address, size, PROT_READ | PROT_WRITE), 0xff, size), mapped[address] = size, 0;
}
int aclrtUnmapMem(void* address) {
  std::lock_guard<std::mutex> held(lock);
  return map(address, mapped.extract(address).mapped(), PROT_NONE), 0;
}
int aclrtGetMemInfo(int, size_t* free, size_t* total) { return *free = kMemory - used, *total = kMemory, 0; }
int aclrtIpcMemGetExportKey(void* address, size_t, char* key, size_t length, uint64_t) {
  std::lock_guard<std::mutex> held(lock);
  return snprintf(key, length, "/proc/%d/fd/%d", getpid(), blocks.at(address).file), 0;
}
int aclrtIpcMemImportByKey(void** address, const char* key, uint64_t) {
  int file = open(key, O_RDWR);
  *address = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return close(file) ? kBadDevice : 0;
}
int aclrtMallocHost(void** address, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  return posix_memalign(address, 64, size) ? kNoMemory : (pinned[(char*)*address] = size, 0);
}
int aclrtMallocHostWithCfg(void** address, size_t size, void*) { return aclrtMallocHost(address, size); }
int aclrtFreeHost(char* address) {
  std::lock_guard<std::mutex> held(lock);
  return pinned.erase(address), free(address), 0;
}
// torch_npu waits for a copy to or from host memory that is not pinned.
int aclrtPointerGetAttributes(char* address, int* attributes) {
  std::lock_guard<std::mutex> held(lock);
  auto block = pinned.upper_bound(address);
  bool inside = block != pinned.begin() && (--block, address < block->first + block->second);
  return attributes[1] = inside ? kPinned : kUnregistered, 0;
}
int aclrtMemset(void* to, size_t, int value, size_t size) { return memset(to, value, size), 0; }
int aclrtMemsetAsync(void* to, size_t, long value, size_t size) {
  return ++copies, deferring ? tell("fill", to, (void*)value, (void*)size) : (memset(to, value, size), 0);
}
int aclrtSynchronizeDevice() { return deferring ? tell("synchronize") : 0; }
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }
int aclrtMemcpy(void* to, size_t, void* from, size_t size) {
  return ++copies, aclrtSynchronizeDevice() ?: (memmove(to, from, size), 0);
}
int aclrtMemcpyAsync(void* to, size_t, void* from, size_t size) {
  return ++copies, deferring ? tell("copy", to, from, (void*)size) : (memmove(to, from, size), 0);
}
int aclrtMemcpyAsyncWithCondition(void* to, size_t, void* from, size_t size) { return aclrtMemcpyAsync(to, 0, from, size); }

struct Key { char bytes[64]; };
static int handle(void** made) { return *made = malloc(1), 0; }
int aclrtCreateStream(void** made) { return handle(made); }
int aclrtCreateStreamWithConfig(void** made) { return handle(made); }
int aclrtCreateEventWithFlag(void** made) { return handle(made); }
int aclrtCreateEventExWithFlag(void** made) { return handle(made); }
int aclrtIpcOpenEventHandle(Key, void** made) { return handle(made); }
int aclrtQueryEventStatus(void*, int* recorded) { return *recorded = 1, 0; }
int aclrtQueryEventWaitStatus(void*, int* waiting) { return *waiting = 0, 0; }
int aclrtStreamQuery(void*, int* busy) { return *busy = 0, 0; }
int aclmdlRICaptureGetInfo(void*, int* active, long* graph) {
  if (graph) *graph = capturing;
  return *active = capturing != 0, 0;
}
int aclmdlRIGetId(long graph, uint32_t* id) { return *id = graph, 0; }
int aclrtSynchronizeStream() { return aclrtSynchronizeDevice() ?: operators.empty() ? 0 : tell("wait"); }
int aclrtSynchronizeStreamWithTimeout() { return aclrtSynchronizeStream(); }
int aclrtLaunchHostFunc(void*, void (*function)(void*), void* data) { return function(data), 0; }
int HcclGetCommAsyncError(void*, int* error) { return *error = 0, 0; }

}  // extern "C"

// torch_npu calls these by their place among the virtual functions, so the order matters.
namespace atb {

struct Tensor;
struct Context {
  virtual ~Context() {}
  virtual int SetExecuteStream(void*) { return 0; }
};
struct Operation {
  const char* name;
  char parameters[64];
  virtual ~Operation() {}
  virtual void GetName() { abort(); }
  virtual void InferShape() { abort(); }
  virtual void GetInputNum() { abort(); }
  virtual void GetOutputNum() { abort(); }
  // torch_npu ignores what Execute returns, so the work is done here.
  virtual int Setup(void* tensors, uint64_t& workspace) { return workspace = 0, tell(name, parameters, tensors); }
  virtual int Execute() { return 0; }
};
struct Utils { static uint64_t GetTensorSize(const Tensor&); };
uint64_t Utils::GetTensorSize(const Tensor&) { return 0; }
int CreateContext(Context** made) { return *made = new Context, 0; }

template <class Parameters>
int CreateOperation(const Parameters& parameters, Operation** made) {
  (*made = new Operation)->name = Parameters::name;
  return memcpy((*made)->parameters, &parameters, sizeof Operation::parameters), 0;
}

#define OPERATION(NAME) \
  namespace infer { struct NAME##Param { static constexpr auto name = #NAME "Operation"; }; } \
  template int CreateOperation(const infer::NAME##Param&, Operation**);
OPERATION(PagedAttention)
OPERATION(ReshapeAndCache)
OPERATION(Rope)

}  // namespace atb
