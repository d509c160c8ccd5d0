// The native runner: follows the plan of a piece, or of a whole program, with no Python between its kernels.
//
// This file is the Python type. In runner/, plan.h reads a plan, frame.h follows it, and team.h has the threads. Like
// the dispatcher, the runner uses only CPython's API. No destructor here touches Python: at exit, a daemon thread is
// unwound without the GIL.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstddef>

#include "runner/frame.h"

#define INTERFACE_VERSION 5

namespace {

struct State {
  Plan plan;
  std::vector<std::unique_ptr<Frame>> idle;  // as many as there have been calls at once. The GIL guards it
};

struct Runner {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* arguments;
  State* state;
};

PyObject* run_in_a_frame(State& state, PyObject* inputs) {
  if (state.idle.empty()) state.idle.push_back(std::make_unique<Frame>(state.plan));
  if (!state.idle.back()->accepts(PySequence_Fast_ITEMS(inputs))) return PyObject_CallOneArg(state.plan.fallback, inputs);
  std::unique_ptr<Frame> frame = std::move(state.idle.back());
  state.idle.pop_back();
  PyObject* outputs = frame->run(inputs);
  state.idle.push_back(std::move(frame));
  return outputs;
}

// runner(inputs) takes a tuple, or a list that it empties, and returns a tuple of the outputs.
PyObject* Runner_vectorcall(PyObject* self, PyObject* const* args, size_t flags, PyObject* names) {
  State& state = *reinterpret_cast<Runner*>(self)->state;
  const bool has_sequence = !names && PyVectorcall_NARGS(flags) == 1 && (PyList_Check(args[0]) || PyTuple_Check(args[0]));
  if (!has_sequence || Py_SIZE(args[0]) != state.plan.inputs) {
    return PyErr_Format(PyExc_TypeError, "this piece takes a list of %zd inputs", state.plan.inputs);
  }
  const int passes = passes_gate(state.plan, PySequence_Fast_ITEMS(args[0]));
  if (passes <= 0) return passes < 0 ? nullptr : PyObject_CallOneArg(state.plan.fallback, args[0]);
  try {
    return run_in_a_frame(state, args[0]);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* Runner_new(PyTypeObject* type, PyObject* args, PyObject*) {
  Runner* self = reinterpret_cast<Runner*>(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  self->vectorcall = Runner_vectorcall;
  self->arguments = Py_NewRef(args);
  try {
    self->state = new State();
    if (PlanReader(self->state->plan).read(args)) return reinterpret_cast<PyObject*>(self);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  Py_DECREF(self);
  return nullptr;
}

// The first argument, which the runner only keeps.
PyObject* Runner_loaded_plan(PyObject* self, void*) {
  return Py_NewRef(PyTuple_GET_ITEM(reinterpret_cast<Runner*>(self)->arguments, 0));
}

// A runner's objects never change, so like a tuple it needs no tp_clear.
int Runner_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(reinterpret_cast<Runner*>(self)->arguments);
  return 0;
}

void Runner_dealloc(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete reinterpret_cast<Runner*>(self)->state;
  Py_XDECREF(reinterpret_cast<Runner*>(self)->arguments);
  Py_TYPE(self)->tp_free(self);
}

// The numbers of a plan's operators and kinds, by name.
PyObject* numbering() {
#define AS_FORMAT(name) "si"
#define AS_ITEM(name) , #name, int(name)
#define ALL_NAMES(DO) OPERATORS(DO) VALUE_KINDS(DO) STEP_KINDS(DO)
  return Py_BuildValue("{" ALL_NAMES(AS_FORMAT) "}" ALL_NAMES(AS_ITEM));
}

PyGetSetDef attributes[] = {{"loaded_plan", Runner_loaded_plan}, {}};
PyTypeObject RunnerType = {PyVarObject_HEAD_INIT(nullptr, 0) "magi_compiler._runner.Runner", sizeof(Runner)};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "magi_compiler._runner", nullptr, -1};

}  // namespace

PyMODINIT_FUNC PyInit__runner() {
  RunnerType.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  RunnerType.tp_new = Runner_new;
  RunnerType.tp_call = PyVectorcall_Call;
  RunnerType.tp_vectorcall_offset = offsetof(Runner, vectorcall);
  RunnerType.tp_getset = attributes;
  RunnerType.tp_traverse = Runner_traverse;
  RunnerType.tp_dealloc = Runner_dealloc;
  PyObject* module = PyModule_Create(&definition);
  PyObject* numbers = module ? numbering() : nullptr;
  if (!numbers || PyModule_AddObjectRef(module, "NUMBERS", numbers) < 0 || PyModule_AddType(module, &RunnerType) < 0 ||
      PyModule_AddIntMacro(module, INTERFACE_VERSION) < 0) {
    Py_CLEAR(module);
  }
  Py_XDECREF(numbers);
  return module;
}
