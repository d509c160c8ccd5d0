// Following a plan's steps for one call.
//
// The steps between two calls of Python form a stretch. Its tensors are made and its addresses found beforehand, so
// that it runs without the GIL, in one parallel region.
#pragma once
#include "registers.h"
#include "slots.h"
#include "team.h"

namespace {

// Below this many bytes of operands, a stretch ends sooner than another thread could make use of the GIL.
constexpr int64_t WORTH_RELEASING_THE_GIL = 1 << 18;
// A stretch ends early, rather than make a tensor while it holds this many bytes that it no longer needs.
constexpr int64_t WORTH_FREEING = 1 << 22;
// It also ends after this long, so that signal handlers run, as for Ctrl-C.
constexpr auto LONGEST_STRETCH = std::chrono::milliseconds(100);

// The state of one call, which later calls reuse. A method that returns false or null has set a Python error.
class Frame {
 public:
  explicit Frame(const Plan& plan)
      : plan(plan),
        registers(plan.registers),
        slots(plan, registers.data()),
        choices(plan.sites.size()),
        team(plan.tools.openmp, plan.site_steps),
        uses_threads(plan.steps.size()),
        arguments(plan.most_operands),
        operands(plan.most_operands),
        dims(2 * plan.most_dims) {
    addressed.reserve(plan.storages.size());
  }

  // Computes the registers. False if the plan does not serve these inputs.
  bool accepts(PyObject* const* inputs) { return evaluate(plan, inputs, registers.data()); }

  // `inputs` is a tuple, or a list, which is emptied.
  PyObject* run(PyObject* inputs) {
    current = freed = team.next_site = 0;
    const bool is_ready = slots.fill(PySequence_Fast_ITEMS(inputs)) && recall_choices() &&
                          (!PyList_Check(inputs) || PyList_SetSlice(inputs, 0, plan.inputs, nullptr) == 0);
    PyObject* outputs = is_ready ? follow_steps() : nullptr;
    outputs ? finish() : finish_after_error();
    return outputs;
  }

 private:
  const Plan& plan;
  std::vector<int64_t> registers;
  Slots slots;
  std::vector<PyObject*> choices;  // for each site: None, or (address and parameters, their owner). Null if unknown
  ThreadTeam team;
  std::vector<bool> uses_threads;  // whether each step did when it last ran
  size_t current = 0, freed = 0;   // steps

  // The present stretch.
  uint64_t stretches = 0;
  size_t end = 0;
  Numbers addressed;  // its storages
  bool is_long = false;
  int64_t threads = 1;
  Clock::time_point deadline;
  int status = DONE;  // of the current step
  const char* message = nullptr;

  // The operands of the current step, for a kernel or for a site.
  std::vector<Argument> arguments;
  std::vector<Operand> operands;
  std::vector<int64_t> dims;

  PyObject* follow_steps() {
    for (;;) {
      free_until(current);
      const Step& step = plan.steps[current];
      if (is_native(step)) {
        if (!begin_stretch() || !run_stretch()) return nullptr;
      } else if (!slots.make_tensors(step.operands)) {
        return nullptr;
      } else if (step.kind == RETURN) {
        return objects_of(step, PyTuple_New);
      } else if (!(step.kind == SITE && !choices[step.site] ? choose(step) : run_python(step))) {
        return nullptr;
      }
    }
  }

  void finish() {
    free_until(plan.steps.size());
    for (PyObject*& choice : choices) Py_CLEAR(choice);
    slots.return_arena();
  }

  void finish_after_error() {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    finish();
    PyErr_Restore(type, error, traceback);
  }

  void free_last_uses(Span<Value> values) {
    for (const Value& value : values) {
      if (value.is_last_use) slots.clear(value.storage);
    }
  }

  void free_until(size_t step) {
    for (; freed < step; freed++) free_last_uses(plan.steps[freed].values());
  }

  // Sites

  bool is_native(const Step& step) const {
    return step.kind == KERNEL || (step.kind == SITE && choices[step.site] && choices[step.site] != Py_None);
  }

  PyObject* class_of(const Site& site) const {
    PyObject* key = PyBytes_FromStringAndSize(nullptr, site.varying.size());
    for (size_t i = 0; key && i < site.varying.size(); i++) {
      PyBytes_AS_STRING(key)[i] = bit_length(registers[site.varying[i]]);
    }
    return key;
  }

  bool recall_choices() {
    for (size_t i = 0; i < choices.size(); i++) {
      PyObject* key = class_of(plan.sites[i]);
      if (!key) return false;
      choices[i] = Py_XNewRef(PyDict_GetItem(plan.sites[i].choices, key));
      Py_DECREF(key);
    }
    return true;
  }

  bool choose(const Step& step) {
    const Site& site = plan.sites[step.site];
    if (!(choices[step.site] = call_with_operands(step, site.choose))) return false;
    PyObject* key = class_of(site);
    const bool is_kept = key && PyDict_SetItem(site.choices, key, choices[step.site]) == 0;
    Py_XDECREF(key);
    return is_kept;
  }

  // Python steps

  // The step's operands in a new tuple or list, after `first` if that is given.
  PyObject* objects_of(const Step& step, PyObject* (*make)(Py_ssize_t), PyObject* first = nullptr) {
    const size_t skipped = first != nullptr;
    return filled(make(skipped + step.operands.size()), [&](size_t i) {
      return i < skipped ? Py_NewRef(first) : slots.object_of(step.operands[i - skipped]);
    });
  }

  PyObject* call_with_operands(const Step& step, PyObject* first) {
    PyObject* given = objects_of(step, PyTuple_New, first);
    PyObject* result = given ? PyObject_Call(step.function, given, nullptr) : nullptr;
    Py_XDECREF(given);
    return result;
  }

  PyObject* call_step(const Step& step) {
    if (step.kind != GLUE) return call_with_operands(step, step.kind == SITE ? plan.sites[step.site].run : nullptr);
    PyObject* given = objects_of(step, PyList_New);
    if (given) free_last_uses(step.operands);
    return call(step.function, {given});
  }

  // The function returns a tuple of its results, or a site's single result.
  bool run_python(const Step& step) {
    PyObject* returned = call_step(step);
    if (!returned) return false;
    const bool is_sequence = PyTuple_Check(returned) || PyList_Check(returned);
    PyObject** results = is_sequence ? PySequence_Fast_ITEMS(returned) : &returned;
    const bool is_sound = size_t(is_sequence ? PySequence_Fast_GET_SIZE(returned) : 1) == step.results.size();
    if (!is_sound) PyErr_SetString(PyExc_RuntimeError, "a kernel did not return as many tensors as its op declares");
    for (size_t i = 0; is_sound && i < step.results.size(); i++) slots.put(step.results[i].storage, Py_NewRef(results[i]));
    Py_DECREF(returned);
    advance();
    return is_sound;
  }

  void advance() { team.next_site += plan.steps[current++].kind == SITE; }

  // Native steps

  // Addresses are found anew and last of all, since any Python code may move any tensor's memory.
  bool begin_stretch() {
    int64_t bytes = 0, unneeded = 0;
    bool has_site = false;
    const auto needs_tensor = [&](const Value& value) { return slots.needs_tensor(value); };
    stretches++;
    addressed.clear();
    for (end = current; is_native(plan.steps[end]); end++) {
      const Span<Value> values = plan.steps[end].values();
      if (unneeded >= WORTH_FREEING && std::any_of(values.begin(), values.end(), needs_tensor)) break;
      if (!slots.make_tensors(values)) return false;
      has_site |= plan.steps[end].kind == SITE;
      for (const Value& value : values) {
        if (!value.has_storage()) continue;
        const int64_t size = registers[plan.storages[value.storage].bytes];
        if (slots.is_new_to(stretches, value.storage)) addressed.push_back(value.storage), bytes += size;
        if (value.is_last_use && slots.is_only_owner(value.storage)) unneeded += size;
      }
    }
    is_long = bytes >= WORTH_RELEASING_THE_GIL;
    threads = 1;
    if ((is_long || has_site) && !count_threads()) return false;
    // In two loops, the cache misses of the first overlap.
    return std::all_of(addressed.begin(), addressed.end(), [&](int32_t each) { return slots.locate(each); }) &&
           std::all_of(addressed.begin(), addressed.end(), [&](int32_t each) { return slots.secure(each, is_long); });
  }

  // Asking torch also gives a new thread of Python the count that was set, which Inductor's kernels get from OpenMP.
  bool count_threads() {
    PyObject* count = PyObject_CallNoArgs(plan.tools.thread_count);
    if (!count) return false;
    threads = PyLong_AsLongLong(count);
    Py_DECREF(count);
    try {
      if (team_or_null()) team.resize(threads);
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
    return true;
  }

  Team* team_or_null() { return threads > 1 && plan.tools.openmp.parallel ? &team : nullptr; }

  bool run_stretch() {
    PyThreadState* released = is_long ? PyEval_SaveThread() : nullptr;
    if (is_long) deadline = Clock::now() + LONGEST_STRETCH;
    for (status = DONE; status == DONE && current < end;) {
      if (uses_threads[current] && team_or_null()) {
        team.open([&] {
          while (status == DONE && current < end) run_native();
        });
        if (status != NEEDS_OWN_REGION) continue;
      }
      run_native();
    }
    if (released) PyEval_RestoreThread(released);
    if (status == DONE) return !is_long || PyErr_CheckSignals() == 0;
    if (status == DECLINED) return run_python(plan.steps[current]);
    if (status == NO_MEMORY) return PyErr_NoMemory();
    if (PyObject* error = call(plan.tools.kernel_error, {PyUnicode_DecodeFSDefault(message)})) {
      PyErr_SetObject(PyExceptionInstance_Class(error), error);
      Py_DECREF(error);
    }
    return false;
  }

  // Runs the current step and sets `status`. It goes on to the next step if that is DONE.
  void run_native() {
    const Step& step = plan.steps[current];
    team.has_shared = false;
    team.is_at_site = step.kind == SITE;
    status = step.kind == KERNEL ? run_kernel(step) : run_site(step);
    uses_threads[current] = team.has_shared;
    if (status != DONE) return;
    advance();
    if (is_long && Clock::now() > deadline) end = current;
  }

  int run_kernel(const Step& step) {
    Argument* argument = arguments.data();
    for (const Value& value : step.operands) {
      if (value.kind == INTEGER) {
        argument++->integer = registers[value.number];
      } else {
        argument++->pointer = slots.data_of(value);
      }
    }
    return step.kernel(arguments.data(), team_or_null(), &message);
  }

  int run_site(const Step& step) {
    Operand* operand = operands.data();
    int64_t* dim = dims.data();
    for (const Value& value : step.values()) {
      *operand++ = {value.kind == NOTHING ? nullptr : slots.data_of(value), value.rank, dim, dim + value.rank};
      for (int32_t size : plan.sizes_of(value)) *dim++ = registers[size];
      for (int32_t stride : plan.strides_of(value)) *dim++ = registers[stride];
    }
    // A choice begins with a bytes object, which is safe to read without the GIL.
    const char* bytes = PyBytes_AS_STRING(PyTuple_GET_ITEM(choices[step.site], 0));
    const int64_t* words = reinterpret_cast<const int64_t*>(bytes);
    const Call described{operands.data(), int64_t(step.values().size()), words + 1, threads, team_or_null()};
    return reinterpret_cast<Entry>(words[0])(&described);
  }
};

}  // namespace
