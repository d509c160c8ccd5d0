// The native runner: follows the plan of one piece of CPU inference, with no Python between its kernels.
//
// `magi_compiler/runtime/plan.py` says what each part of a plan means. Like the dispatcher, the runner uses
// only CPython's API. No destructor here touches Python: at exit, a daemon thread is unwound without the GIL.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <vector>

#include "abi.h"
#include "storages.h"

#define INTERFACE_VERSION 3

namespace {

using Numbers = std::vector<int64_t>;

// The same numbers as in plan.py.
enum Operator { CONSTANT, INPUT, ADD, MULTIPLY, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM };
enum ValueKind { NOTHING, INTEGER, WHOLE, VIEW };
enum StepKind { KERNEL, SITE, PYTHON, RETURN };

// Below this many bytes of operands, a piece ends sooner than another thread could make use of the GIL.
constexpr int64_t WORTH_RELEASING_THE_GIL = 1 << 18;

// An argument of one of Inductor's kernels, whose entry point returns null or the message of an error.
union Argument {
  void* pointer;
  int64_t integer;
};
using KernelEntry = const char* (*)(const Argument*);

struct Arithmetic {
  int op;
  long long left, right;
};

struct Storage {
  PyObject* dtype;
  long long item_size, bytes, place;  // the last two are registers, and `place` is -1 outside the arena
  int is_addressed;
};

struct Value {
  int kind;
  long long storage, number;  // `number` is the register of an integer, or of a view's offset
  Numbers sizes, strides;
};

struct Step {
  int kind;
  Numbers operands, results, allocates, frees, varying;
  PyObject* function;      // for a kernel, the address of its entry point
  PyObject *run, *choose;  // of a site, which `function` calls with its operands in their places
  PyObject* choices;       // what `choose` answered, by the bit lengths of the `varying` registers
  KernelEntry kernel;
};

// The objects are borrowed from `Runner::arguments`.
struct Plan {
  Py_ssize_t inputs;
  PyObject* constants;
  std::vector<Arithmetic> integers;
  std::vector<Storage> storages;
  std::vector<Value> values;
  std::vector<Step> steps;
  long long arena_bytes, work;
  PyObject *twin, *tensor_type, *empty, *empty_large, *reinterpret, *thread_count;
  PyObject *take_arena, *return_arena, *kernel_error;
  long long large;
  void* (*data_pointer)(PyObject*);
  size_t most_operands = 0, most_dims = 0;  // of any one step
};

// Python's `//` and `%`, which round down. The divisor is positive.
int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }
int64_t modulo(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }

char bit_length(int64_t size) { return size ? 64 - __builtin_clzll(size) : 0; }

// False if an input is not a plain integer or a result is out of range, which the twin is left to deal with.
bool evaluate(const Plan& plan, PyObject* inputs, int64_t* registers) {
  int64_t* result = registers;
  for (const auto& [op, left, right] : plan.integers) {
    if (op == CONSTANT) {
      *result = left;
    } else if (op == INPUT) {
      PyObject* input = PyList_GET_ITEM(inputs, left);
      int overflow = !PyLong_Check(input);
      if (!overflow) *result = PyLong_AsLongLongAndOverflow(input, &overflow);
      if (overflow) return false;
    } else {
      const int64_t a = registers[left], b = registers[right];
      if (op == ADD && __builtin_add_overflow(a, b, result)) return false;
      if (op == MULTIPLY && __builtin_mul_overflow(a, b, result)) return false;
      if (op == FLOOR_DIVIDE || op == MODULO) {
        if (b <= 0) return false;
        *result = op == MODULO ? modulo(a, b) : floor_divide(a, b);
      }
      if (op == MINIMUM || op == MAXIMUM) *result = op == MINIMUM ? std::min(a, b) : std::max(a, b);
    }
    result++;
  }
  return true;
}

// One call of a piece. A method that returns false or null has set a Python error, and holds the GIL.
class Frame {
 public:
  Frame(const Plan& plan, const int64_t* registers)
      : plan(plan),
        registers(registers),
        slots(plan.storages.size()),
        choices(plan.steps.size()),
        arguments(plan.most_operands),
        operands(plan.most_operands),
        dims(2 * plan.most_dims) {}

  PyObject* run(PyObject* inputs) {
    PyObject* outputs = take(inputs) && take_arena() && recall_choices() ? follow_steps() : nullptr;
    finish();
    return outputs;
  }

 private:
  struct Slot {
    PyObject* object;  // null while the storage is in the arena
    char* data;
    PyObject* held;  // a list of the storages that `data` has pointed into, if other threads may run meanwhile
  };

  const Plan& plan;
  const int64_t* registers;
  std::vector<Slot> slots;         // for each storage
  std::vector<PyObject*> choices;  // for each site: None, or (address and parameters, their owner). Null if unknown
  std::vector<Argument> arguments;
  std::vector<Operand> operands;
  Numbers dims;
  int64_t threads = 0;
  PyObject* arena = nullptr;        // (address, tensors by dtype, ...)
  PyThreadState* thread = nullptr;  // while the GIL is released
  size_t current = 0, freed = 0;    // steps

  bool is_long() const { return registers[plan.work] >= WORTH_RELEASING_THE_GIL; }

  void release_gil() {
    if (!thread && is_long()) thread = PyEval_SaveThread();
  }

  // It also lets go of the objects that the finished steps used last.
  void hold_gil() {
    if (thread) PyEval_RestoreThread(thread);
    thread = nullptr;
    for (; freed < current; freed++) {
      for (int64_t storage : plan.steps[freed].frees) {
        Py_CLEAR(slots[storage].object);
        Py_CLEAR(slots[storage].held);
      }
    }
  }

  // `is_shared` is false for a tensor that the runner has just made, which no other thread knows of.
  bool find_data(int64_t storage, bool is_shared = true) {
    Slot& slot = slots[storage];
    if (!plan.storages[storage].is_addressed || !slot.object) return true;
    if (!PyObject_TypeCheck(slot.object, reinterpret_cast<PyTypeObject*>(plan.tensor_type))) {
      return PyErr_Format(PyExc_TypeError, "a kernel needs a tensor, and was given %R", slot.object);
    }
    const char* before = slot.data;
    try {
      slot.data = static_cast<char*>(plan.data_pointer(slot.object));
    } catch (const std::exception& error) {  // it has no storage
      return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
    if (!looks_freed(slot.data) && !(is_shared && is_long() && slot.data != before)) return true;
    if (!slot.held && !(slot.held = PyList_New(0))) return false;
    return hold_storage(slot.held, slot.object, registers[plan.storages[storage].bytes]);
  }

  // Takes over `object`, which is null after an error.
  bool put(int64_t storage, PyObject* object, bool is_shared = true) {
    Py_XSETREF(slots[storage].object, object);
    return object && find_data(storage, is_shared);
  }

  bool take(PyObject* inputs) {
    for (Py_ssize_t i = 0; i < plan.inputs; i++) {
      if (!put(i, Py_NewRef(PyList_GET_ITEM(inputs, i)))) return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(plan.constants); i++) {
      if (!put(plan.inputs + i, Py_NewRef(PyTuple_GET_ITEM(plan.constants, i)))) return false;
    }
    return PyList_SetSlice(inputs, 0, plan.inputs, nullptr) == 0;
  }

  bool take_arena() {
    if (plan.arena_bytes < 0) return true;
    if (!(arena = call(plan.take_arena, {PyLong_FromLongLong(registers[plan.arena_bytes])}))) return false;
    char* base = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(arena, 0)));
    for (size_t i = 0; i < slots.size(); i++) {
      if (plan.storages[i].place >= 0) slots[i].data = base + registers[plan.storages[i].place];
    }
    return true;
  }

  PyObject* key_of(const Step& step) {
    PyObject* key = PyBytes_FromStringAndSize(nullptr, step.varying.size());
    for (size_t i = 0; key && i < step.varying.size(); i++) {
      PyBytes_AS_STRING(key)[i] = bit_length(registers[step.varying[i]]);
    }
    return key;
  }

  bool count_threads() {
    PyObject* count = PyObject_CallNoArgs(plan.thread_count);
    if (!count) return false;
    threads = PyLong_AsLongLong(count);
    Py_DECREF(count);
    return true;
  }

  bool recall_choices() {
    for (size_t i = 0; i < choices.size(); i++) {
      if (plan.steps[i].kind != SITE) continue;
      PyObject* key = threads || count_threads() ? key_of(plan.steps[i]) : nullptr;
      if (!key) return false;
      choices[i] = Py_XNewRef(PyDict_GetItem(plan.steps[i].choices, key));
      Py_DECREF(key);
    }
    return true;
  }

  void finish() {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    for (Slot& slot : slots) {
      Py_XDECREF(slot.object);
      Py_XDECREF(slot.held);
    }
    for (PyObject* choice : choices) Py_XDECREF(choice);
    PyObject* returned = arena ? call(plan.return_arena, {arena}) : nullptr;
    Py_XDECREF(returned);
    PyErr_Restore(type, error, traceback);
  }

  // Takes over the arguments, any of which is null after an error.
  static PyObject* call(PyObject* function, std::initializer_list<PyObject*> given) {
    const bool is_whole = std::find(given.begin(), given.end(), nullptr) == given.end();
    PyObject* result = is_whole ? PyObject_Vectorcall(function, given.begin(), given.size(), nullptr) : nullptr;
    for (PyObject* each : given) Py_XDECREF(each);
    return result;
  }

  template <typename Make>
  static PyObject* tuple_of(size_t length, Make make) {
    PyObject* tuple = PyTuple_New(length);
    for (size_t i = 0; tuple && i < length; i++) {
      if (PyObject* item = make(i)) {
        PyTuple_SET_ITEM(tuple, i, item);
      } else {
        Py_CLEAR(tuple);
      }
    }
    return tuple;
  }

  PyObject* integers(const Numbers& numbers) {
    return tuple_of(numbers.size(), [&](size_t i) { return PyLong_FromLongLong(registers[numbers[i]]); });
  }

  PyObject* object_of(const Value& value) {
    if (value.kind == NOTHING) return Py_NewRef(Py_None);
    int64_t number = registers[value.number];
    if (value.kind == INTEGER) return PyLong_FromLongLong(number);
    PyObject* base = Py_XNewRef(slots[value.storage].object);
    if (base && value.kind == WHOLE) return base;
    if (!base) {
      const Storage& storage = plan.storages[value.storage];
      if (!(base = PyObject_GetItem(PyTuple_GET_ITEM(arena, 1), storage.dtype))) return nullptr;
      number += registers[storage.place] / storage.item_size;
    }
    return call(plan.reinterpret, {base, integers(value.sizes), integers(value.strides), PyLong_FromLongLong(number)});
  }

  // The step's operands as a tuple, after `first` if that is given.
  PyObject* objects_of(const Step& step, PyObject* first = nullptr) {
    const size_t skipped = first != nullptr;
    return tuple_of(skipped + step.operands.size(), [&](size_t i) {
      return i < skipped ? Py_NewRef(first) : object_of(plan.values[step.operands[i - skipped]]);
    });
  }

  void* data_of(const Value& value) {
    return slots[value.storage].data + registers[value.number] * plan.storages[value.storage].item_size;
  }

  bool allocate(const Value& value) {
    const Storage& storage = plan.storages[value.storage];
    PyObject* empty = registers[storage.bytes] < plan.large ? plan.empty : plan.empty_large;
    PyObject* tensor = call(empty, {integers(value.sizes), integers(value.strides), Py_NewRef(storage.dtype)});
    return put(value.storage, tensor, false);
  }

  PyObject* follow_steps() {
    for (;; current++) {
      const Step& step = plan.steps[current];
      if (!thread || !step.allocates.empty() || step.kind >= PYTHON) hold_gil();
      for (int64_t value : step.allocates) {
        if (!allocate(plan.values[value])) return nullptr;
      }
      if (step.kind == RETURN) return objects_of(step);
      if (!(step.kind == KERNEL ? run_kernel(step) : step.kind == SITE ? run_site(step) : run_python(step))) {
        return nullptr;
      }
    }
  }

  bool run_kernel(const Step& step) {
    for (size_t i = 0; i < step.operands.size(); i++) {
      const Value& value = plan.values[step.operands[i]];
      if (value.kind == INTEGER) {
        arguments[i].integer = registers[value.number];
      } else {
        arguments[i].pointer = data_of(value);
      }
    }
    release_gil();
    const char* message = step.kernel(arguments.data());
    if (!message) return true;
    hold_gil();
    if (PyObject* error = call(plan.kernel_error, {PyUnicode_DecodeFSDefault(message)})) {
      PyErr_SetObject(PyExceptionInstance_Class(error), error);
      Py_DECREF(error);
    }
    return false;
  }

  PyObject* call_back(const Step& step, PyObject* first) {
    hold_gil();
    PyObject* given = objects_of(step, first);
    PyObject* result = given ? PyObject_Call(step.function, given, nullptr) : nullptr;
    Py_XDECREF(given);
    return result;
  }

  // The function returns a tuple of its results, or a site's single result.
  bool run_python(const Step& step) {
    PyObject* returned = call_back(step, step.kind == SITE ? step.run : nullptr);
    if (!returned) return false;
    const bool is_sequence = PyTuple_Check(returned) || PyList_Check(returned);
    PyObject** results = is_sequence ? PySequence_Fast_ITEMS(returned) : &returned;
    bool is_sound = size_t(is_sequence ? PySequence_Fast_GET_SIZE(returned) : 1) == step.results.size();
    if (!is_sound) PyErr_SetString(PyExc_RuntimeError, "a kernel did not return as many tensors as its op declares");
    for (size_t i = 0; is_sound && i < step.results.size(); i++) {
      is_sound = put(plan.values[step.results[i]].storage, Py_NewRef(results[i]));
    }
    Py_DECREF(returned);
    return is_sound && ((step.kind == SITE && is_long()) || find_data_from(current + 1));
  }

  // The native steps up to the next op get their addresses anew. An op may have moved any tensor's memory, and while
  // any Python ran, so may another thread, from which only a long piece is safe.
  bool find_data_from(size_t first) {
    for (const Step* step = &plan.steps[first]; step->kind < PYTHON; step++) {
      for (int64_t index : step->operands) {
        const Value& value = plan.values[index];
        if (value.kind >= WHOLE && !find_data(value.storage)) return false;
      }
    }
    return true;
  }

  bool choose(const Step& step) {
    if (!(choices[current] = call_back(step, step.choose))) return false;
    PyObject* key = key_of(step);
    const bool is_kept = key && PyDict_SetItem(step.choices, key, choices[current]) == 0;
    Py_XDECREF(key);
    return is_kept && (is_long() || find_data_from(current));
  }

  // Fills `operands` with the step's operands and then its results, and returns how many there are.
  int64_t describe_operands(const Step& step) {
    Operand* operand = operands.data();
    int64_t* dim = dims.data();
    for (const Numbers* group : {&step.operands, &step.results}) {
      for (int64_t index : *group) {
        const Value& value = plan.values[index];
        const int64_t rank = value.sizes.size();
        *operand++ = {value.kind == NOTHING ? nullptr : data_of(value), rank, dim, dim + rank};
        for (int64_t size : value.sizes) *dim++ = registers[size];
        for (int64_t stride : value.strides) *dim++ = registers[stride];
      }
    }
    return operand - operands.data();
  }

  bool run_site(const Step& step) {
    if (!choices[current] && !choose(step)) return false;
    if (choices[current] == Py_None) return run_python(step);
    // A choice begins with a bytes object, which is safe to read without the GIL.
    const char* bytes = PyBytes_AS_STRING(PyTuple_GET_ITEM(choices[current], 0));
    const int64_t* words = reinterpret_cast<const int64_t*>(bytes);
    const Call described{operands.data(), describe_operands(step), words + 1, threads, nullptr};
    release_gil();
    const int status = reinterpret_cast<Entry>(words[0])(&described);
    if (status == DONE) return true;
    if (status == DECLINED) return run_python(step);
    hold_gil();
    return PyErr_NoMemory();
  }
};

struct Runner {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* arguments;
  Plan* plan;
};

// runner(inputs) empties the list, and returns a tuple of the outputs.
PyObject* Runner_vectorcall(PyObject* self, PyObject* const* args, size_t flags, PyObject* names) {
  const Plan& plan = *reinterpret_cast<Runner*>(self)->plan;
  if (names || PyVectorcall_NARGS(flags) != 1 || !PyList_Check(args[0]) || PyList_GET_SIZE(args[0]) != plan.inputs) {
    return PyErr_Format(PyExc_TypeError, "this piece takes a list of %zd inputs", plan.inputs);
  }
  try {
    Numbers registers(plan.integers.size());
    if (!evaluate(plan, args[0], registers.data())) return PyObject_CallOneArg(plan.twin, args[0]);
    return Frame(plan, registers.data()).run(args[0]);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

bool decode(PyObject* object, int64_t& number) {
  number = PyLong_AsLongLong(object);
  return !PyErr_Occurred();
}

bool decode(PyObject* row, Arithmetic& each);
bool decode(PyObject* row, Storage& each);
bool decode(PyObject* row, Value& each);
bool decode(PyObject* row, Step& each);

// A converter for PyArg_Parse, from a list or a tuple to a vector.
template <typename Item>
int decode_all(PyObject* sequence, void* vector) {
  PyObject* items = PySequence_Fast(sequence, "a part of a plan is not a sequence");
  if (!items) return 0;
  auto& all = *static_cast<std::vector<Item>*>(vector);
  all.resize(PySequence_Fast_GET_SIZE(items));
  size_t decoded = 0;
  while (decoded < all.size() && decode(PySequence_Fast_GET_ITEM(items, decoded), all[decoded])) decoded++;
  Py_DECREF(items);
  return decoded == all.size();
}

constexpr auto numbers = decode_all<int64_t>;

bool decode(PyObject* row, Arithmetic& each) { return PyArg_ParseTuple(row, "iLL", &each.op, &each.left, &each.right); }

bool decode(PyObject* row, Storage& each) {
  return PyArg_ParseTuple(row, "OLLLp", &each.dtype, &each.item_size, &each.bytes, &each.place, &each.is_addressed);
}

bool decode(PyObject* row, Value& each) {
  return PyArg_ParseTuple(row, "iLLO&O&", &each.kind, &each.storage, &each.number, numbers, &each.sizes, numbers,
                          &each.strides);
}

bool decode(PyObject* row, Step& each) {
  if (!PyArg_ParseTuple(row, "iO&O&O&O&O&O|OOO!", &each.kind, numbers, &each.operands, numbers, &each.results, numbers,
                        &each.allocates, numbers, &each.frees, numbers, &each.varying, &each.function, &each.run,
                        &each.choose, &PyDict_Type, &each.choices)) {
    return false;
  }
  if (each.kind == KERNEL) each.kernel = reinterpret_cast<KernelEntry>(PyLong_AsVoidPtr(each.function));
  return !PyErr_Occurred();
}

void measure_steps(Plan& plan) {
  for (const Step& step : plan.steps) {
    size_t dims = 0;
    for (const Numbers* group : {&step.operands, &step.results}) {
      for (int64_t index : *group) dims += plan.values[index].sizes.size();
    }
    plan.most_operands = std::max(plan.most_operands, step.operands.size() + step.results.size());
    plan.most_dims = std::max(plan.most_dims, dims);
  }
}

// `load_plan.py` gives the arguments.
PyObject* Runner_new(PyTypeObject* type, PyObject* args, PyObject*) {
  Runner* self = reinterpret_cast<Runner*>(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  self->vectorcall = Runner_vectorcall;
  self->arguments = Py_NewRef(args);
  Plan& plan = *(self->plan = new Plan());
  unsigned long long data_pointer;
  if (!PyArg_ParseTuple(args, "nO!O&O&O&O&LLOO!KOOLOOOOO", &plan.inputs, &PyTuple_Type, &plan.constants,
                        decode_all<Arithmetic>, &plan.integers, decode_all<Storage>, &plan.storages, decode_all<Value>,
                        &plan.values, decode_all<Step>, &plan.steps, &plan.arena_bytes, &plan.work, &plan.twin,
                        &PyType_Type, &plan.tensor_type, &data_pointer, &plan.empty, &plan.empty_large, &plan.large,
                        &plan.reinterpret, &plan.thread_count, &plan.take_arena, &plan.return_arena,
                        &plan.kernel_error)) {
    Py_DECREF(self);
    return nullptr;
  }
  plan.data_pointer = reinterpret_cast<void* (*)(PyObject*)>(data_pointer);
  measure_steps(plan);
  return reinterpret_cast<PyObject*>(self);
}

// A runner is immutable, so like a tuple it needs no tp_clear.
int Runner_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(reinterpret_cast<Runner*>(self)->arguments);
  return 0;
}

void Runner_dealloc(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete reinterpret_cast<Runner*>(self)->plan;
  Py_XDECREF(reinterpret_cast<Runner*>(self)->arguments);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject RunnerType = {PyVarObject_HEAD_INIT(nullptr, 0) "magi_compiler._runner.Runner", sizeof(Runner)};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "magi_compiler._runner", nullptr, -1};

}  // namespace

PyMODINIT_FUNC PyInit__runner() {
  RunnerType.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  RunnerType.tp_new = Runner_new;
  RunnerType.tp_call = PyVectorcall_Call;
  RunnerType.tp_vectorcall_offset = offsetof(Runner, vectorcall);
  RunnerType.tp_traverse = Runner_traverse;
  RunnerType.tp_dealloc = Runner_dealloc;
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &RunnerType) < 0 || PyModule_AddIntMacro(module, INTERFACE_VERSION) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
