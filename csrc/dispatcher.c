/* The native dispatcher: binds a call's arguments, checks guards, gathers weights and runs the variant that fits.
 *
 * It is the native form of `magi_compiler/runtime/dispatch.py` and `guards/checker.py`, which say what each part
 * means. It uses only CPython's API, so one build serves every version of torch.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define INTERFACE_VERSION 4
#define ON_STACK 64
#define CACHE_LINE 64
#define LOOK_AHEAD 32 /* registers */
#define MANY_ARGUMENTS 8
#define LONGEST_INTERVAL 512 /* calls between two summaries */

/* Up to Python 3.12, each change to a dict gives it a version that no dict has had (PEP 509). */
#define HAS_DICT_VERSIONS (PY_VERSION_HEX < 0x030D0000)
#define HAS_SUMMARIES (HAS_DICT_VERSIONS && SIZEOF_VOID_P == 8)

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#else
#define PREFETCH(address) ((void)0)
#endif

/* The members of `checker.Op`, which instructions give by name. The loads come first, and end with LAST_LOAD. */
#define FOR_EACH_OP(DO) \
    DO(CONST) DO(ATTR) DO(ITEM) DO(ITEM_AT) DO(APPLY) DO(IS) DO(TYPE_IS) DO(SAME_VALUE) DO(LENGTH) DO(CONTAINS) DO(LACKS) \
    DO(HAS_ATTR) DO(LACKS_ATTR) DO(SAME_AS) DO(PROBE) DO(CALL)
#define AS_NUMBER(op) op,
#define AS_NAME(op) #op,
enum { FOR_EACH_OP(AS_NUMBER) OP_COUNT, LAST_LOAD = APPLY };
static const char *const OP_NAMES[] = {FOR_EACH_OP(AS_NAME)};

typedef struct {
    uintptr_t place; /* an address, or a register */
    uint64_t content;
} Word;

/* Instructions that can be skipped together, as summary.h explains. */
typedef struct {
    struct Instruction *end;
    Py_ssize_t filled;          /* the number of registers after it */
    int inputs, words, outputs; /* how many of each follow. The outputs are the registers that are read after it */
    Word items[];
} Stretch;

typedef struct Instruction {
    int op;
    int source;         /* the register to look at */
    Py_ssize_t number;  /* a length, another register, or how many registers a call takes */
    PyObject *operand;  /* borrowed from Checker.instructions, as is `expected` */
    PyObject *expected; /* or the item that a dict had at `version`, borrowed from it, or NULL if it had none */
    union {
        Py_ssize_t *registers;
        uint64_t version; /* of the dict in which the operand was last looked up, or 0 */
    };
    Stretch *stretch; /* the one that starts here, if any */
    uint64_t outcome; /* a hash of what it found for the last summary */
} Instruction;

/* Where a register's object lay in the last call. It may be gone, so these addresses are only ever prefetched. */
typedef struct {
    uintptr_t object;
#if !HAS_DICT_VERSIONS
    uintptr_t table, table_end; /* that of a dict's items */
#endif
} Footprint;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *instructions, *same_value, *absence;
    Instruction *code;
    Footprint *footprints;
    Py_ssize_t length, roots, registers, weight_count, *weights;
    Py_ssize_t *last_reads;     /* the last instruction that reads each register. The weights are read after all */
    Py_ssize_t calls, interval; /* since the last summary, and from that one to the next */
} Checker;

static PyTypeObject CheckerType;

static PyObject **take_slots(Py_ssize_t count, PyObject **stack) {
    PyObject **slots = count <= ON_STACK ? stack : PyMem_New(PyObject *, count);
    if (!slots) PyErr_NoMemory();
    return slots;
}

static void return_slots(PyObject **slots, PyObject **stack) {
    if (slots != stack) PyMem_Free(slots);
}

/* These return 1 if the check holds, 0 if not, and -1 with an exception. They take over `result`. */
static int truth_of(PyObject *result) {
    if (!result) return -1;
    int holds = result == Py_True || PyObject_IsTrue(result);
    Py_DECREF(result);
    return holds && PyErr_Occurred() ? -1 : holds;
}

static int equals(PyObject *result, PyObject *expected) {
    if (!result) return -1;
    int holds = result == expected ? 1 : PyObject_RichCompareBool(result, expected, Py_EQ);
    Py_DECREF(result);
    return holds;
}

/* Every call reads a dozen of torch's flags. For such builtins, Python's way of calling costs more than they do. */
static PyObject *call_probe(PyObject *probe) {
    if (!PyCFunction_CheckExact(probe) || PyCFunction_GET_FLAGS(probe) != METH_NOARGS) return PyObject_CallNoArgs(probe);
    return PyCFunction_GET_FUNCTION(probe)(PyCFunction_GET_SELF(probe), NULL);
}

static int has_attribute(PyObject *value, PyObject *name) {
    PyObject *found = PyObject_GetAttr(value, name);
    if (found) {
        Py_DECREF(found);
        return 1;
    }
    if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return -1;
    PyErr_Clear();
    return 0;
}

static int negated(int holds) { return holds < 0 ? holds : !holds; }

/* The check of tensors reads, one after another, the C++ objects that their first fields point to. */
static void prefetch_wrapped(PyObject *value) {
    if (Py_TYPE(value)->tp_basicsize < (Py_ssize_t)(sizeof(PyObject) + sizeof(uintptr_t))) return;
    const uintptr_t *fields = (const uintptr_t *)(value + 1);
    for (int line = 0; line < 3; line++) PREFETCH(fields[0] + line * CACHE_LINE);
}

static int call_predicate(const Instruction *step, PyObject **values) {
    PyObject *stack[ON_STACK], **arguments = take_slots(step->number, stack);
    if (!arguments) return -1;
    for (Py_ssize_t i = 0; i < step->number; i++) arguments[i] = values[step->registers[i]];
    for (Py_ssize_t i = 0; step->number >= MANY_ARGUMENTS && i < step->number; i++) prefetch_wrapped(arguments[i]);
    PyObject *result = PyObject_Vectorcall(step->operand, arguments, step->number, NULL);
    return_slots(arguments, stack);
    return truth_of(result);
}

static int is_plain_dict(PyObject *value) { return PyDict_CheckExact(value) || PyODict_CheckExact(value); }

#if HAS_DICT_VERSIONS
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* the version is, in 3.12 */

/* Whether `step->expected` is the value's item for the operand. Most of a model's guards look into dicts that have not
 * changed since the last call, and their tables are then not read. */
static int knows_item(Instruction *step, PyObject *value) {
    if (!is_plain_dict(value)) return 0;
    const uint64_t version = ((PyDictObject *)value)->ma_version_tag;
    if (version == step->version) return 1;
    if (!PyUnicode_CheckExact(step->operand)) return 0;
    PyObject *item = PyDict_GetItemWithError(value, step->operand);
    if (!item && PyErr_Occurred()) return PyErr_Clear(), 0; /* the caller's own look-up raises it again */
    if (version != ((PyDictObject *)value)->ma_version_tag) return 0; /* another key's `__eq__` has changed it */
    step->expected = item, step->version = version;
    return 1;
}
#else
#define knows_item(step, value) 0
#endif

static PyObject *item_of(Instruction *step, PyObject *value) {
    return knows_item(step, value) && step->expected ? Py_NewRef(step->expected) : PyObject_GetItem(value, step->operand);
}

static int contains(Instruction *step, PyObject *value) {
    return knows_item(step, value) ? step->expected != NULL : PySequence_Contains(value, step->operand);
}

static PyObject *load(Instruction *step, PyObject **values) {
    PyObject *value = values[step->source];
    switch (step->op) {
    case CONST: return Py_NewRef(step->operand);
    case ATTR: return PyObject_GetAttr(value, step->operand);
    case ITEM: return item_of(step, value);
    case ITEM_AT: return PyObject_GetItem(value, values[step->number]);
    default: return PyObject_CallOneArg(step->operand, value);
    }
}

static int holds(const Checker *self, Instruction *step, PyObject **values) {
    PyObject *value = values[step->source];
    switch (step->op) {
    case IS: return value == step->operand;
    case TYPE_IS: return (PyObject *)Py_TYPE(value) == step->operand;
    case SAME_VALUE:
        if (value == step->operand) return 1;
        return truth_of(PyObject_CallFunctionObjArgs(self->same_value, value, step->operand, NULL));
    case LENGTH: {
        Py_ssize_t length = is_plain_dict(value) ? PyDict_GET_SIZE(value) : PyObject_Length(value);
        return length < 0 ? -1 : length == step->number;
    }
    case CONTAINS: return contains(step, value);
    case LACKS: return negated(contains(step, value));
    case HAS_ATTR: return has_attribute(value, step->operand);
    case LACKS_ATTR: return negated(has_attribute(value, step->operand));
    case SAME_AS: return value == values[step->number];
    case PROBE: return equals(call_probe(step->operand), step->expected);
    default: return call_predicate(step, values);
    }
}

static void note_footprint(Footprint *footprint, PyObject *value) {
    if (footprint->object == (uintptr_t)value) return;
    footprint->object = (uintptr_t)value;
#if !HAS_DICT_VERSIONS
    Py_ssize_t items = PyDict_CheckExact(value) ? Py_MIN(PyDict_GET_SIZE(value), 32) : 0;
    const PyDictObject *dict = (const PyDictObject *)value;
    footprint->table = !items ? 0 : dict->ma_values ? (uintptr_t)dict->ma_values : (uintptr_t)dict->ma_keys;
    footprint->table_end = !items ? 0 : footprint->table + CACHE_LINE + 2 * sizeof(PyObject *) * items;
#endif
}

/* A model's weights push its modules out of the caches between calls. Each load depends on an earlier one, so
 * without this the misses would come one at a time. */
static inline void prefetch_footprint(const Footprint *footprint) {
    if (!footprint->object) return; /* an address with no page costs a walk of the page tables each time */
    PREFETCH(footprint->object - 3 * sizeof(PyObject *)); /* where an instance has its `__dict__` */
    PREFETCH(footprint->object + offsetof(PyDictObject, ma_keys) - 1);
#if !HAS_DICT_VERSIONS
    for (uintptr_t line = footprint->table; line < footprint->table_end; line += CACHE_LINE) PREFETCH(line);
#endif
}

#if HAS_SUMMARIES
#include "summary.h"
#endif

/* Run the instructions, and put a reference to each loaded value in `*held`. Returns as a check does. */
static int run_instructions(Checker *self, PyObject **values, PyObject ***held) {
#if HAS_SUMMARIES
    const int is_due = self->calls >= self->interval;
#endif
    Py_ssize_t filled = self->roots;
    for (Instruction *step = self->code, *end = step + self->length; step < end; step++) {
#if HAS_SUMMARIES
        if (step->stretch && !is_due && skips(step->stretch, values, held)) {
            filled = step->stretch->filled;
            step = step->stretch->end - 1;
            continue;
        }
#endif
        if (step->op > LAST_LOAD) {
            const int status = holds(self, step, values);
            if (status <= 0) return status;
            continue;
        }
        prefetch_footprint(&self->footprints[filled + LOOK_AHEAD]);
        PyObject *value = values[filled] = load(step, values);
        if (!value) return -1;
        note_footprint(&self->footprints[filled++], *(*held)++ = value);
    }
#if HAS_SUMMARIES
    self->calls++;
    if (is_due) { /* again and again, so that the summary catches up with a model that has changed */
        self->calls = 0, self->interval = Py_MIN(2 * self->interval, LONGEST_INTERVAL);
        summarise(self, values);
    }
#endif
    return 1;
}

/* The tuple of weights if every check holds, else None. */
static PyObject *check(Checker *self, PyObject *const *roots) {
    PyObject *stack[ON_STACK], **values = take_slots(2 * self->registers - self->roots, stack), *result = NULL;
    if (!values) return NULL;
    PyObject **const first_held = values + self->registers, **held = first_held;
    memcpy(values, roots, self->roots * sizeof(PyObject *));
    int status = run_instructions(self, values, &held);
    if (status < 0 && PyErr_ExceptionMatches(self->absence)) {
        PyErr_Clear();
        status = 0;
    }
    if (status == 0) result = Py_NewRef(Py_None);
    if (status > 0 && (result = PyTuple_New(self->weight_count))) {
        for (Py_ssize_t i = 0; i < self->weight_count; i++) PyTuple_SET_ITEM(result, i, Py_NewRef(values[self->weights[i]]));
    }
    while (held > first_held) Py_DECREF(*--held);
    return_slots(values, stack);
    return result;
}

static PyObject *Checker_vectorcall(PyObject *self, PyObject *const *args, size_t flags, PyObject *names) {
    if (names || PyVectorcall_NARGS(flags) != ((Checker *)self)->roots) {
        return PyErr_Format(PyExc_TypeError, "a checker takes the %zd roots, by position", ((Checker *)self)->roots);
    }
    return check((Checker *)self, args);
}

static int is_register(Py_ssize_t index, Py_ssize_t filled) {
    if (index >= 0 && index < filled) return 1;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "an instruction reads a register that is not filled");
    return 0;
}

static int read_registers(PyObject *tuple, Py_ssize_t filled, Py_ssize_t **into, Py_ssize_t *count) {
    *count = PyTuple_GET_SIZE(tuple);
    if (!(*into = PyMem_New(Py_ssize_t, *count + 1))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < *count; i++) {
        if (!is_register((*into)[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, i)), filled)) return 0;
    }
    return 1;
}

static int is_tuple(PyObject *value) {
    if (!PyTuple_Check(value)) PyErr_SetString(PyExc_TypeError, "an instruction and its parts must be tuples");
    return PyTuple_Check(value);
}

static int decode(PyObject *tuple, Instruction *step, Py_ssize_t *filled) {
    const char *name;
    if (!is_tuple(tuple) || !PyArg_ParseTuple(tuple, "siO", &name, &step->source, &step->operand)) return 0;
    for (step->op = 0; step->op < OP_COUNT && strcmp(name, OP_NAMES[step->op]) != 0;) step->op++;
    if (!is_register(step->source, *filled)) return 0;
    PyObject *operand = step->operand, *registers;
    switch (step->op) {
    case CONST: case ATTR: case ITEM: case APPLY: return ++*filled, 1;
    case IS: case TYPE_IS: case SAME_VALUE: case CONTAINS: case LACKS: case HAS_ATTR: case LACKS_ATTR: return 1;
    case LENGTH: return step->number = PyLong_AsSsize_t(operand), !PyErr_Occurred();
    case SAME_AS: return is_register(step->number = PyLong_AsSsize_t(operand), *filled);
    case ITEM_AT: return is_register(step->number = PyLong_AsSsize_t(operand), (*filled)++);
    case PROBE: return is_tuple(operand) && PyArg_ParseTuple(operand, "OO", &step->operand, &step->expected);
    case CALL:
        return is_tuple(operand) && PyArg_ParseTuple(operand, "OO!", &step->operand, &PyTuple_Type, &registers) &&
               read_registers(registers, *filled, &step->registers, &step->number);
    default: return PyErr_Format(PyExc_ValueError, "unknown instruction %s", name), 0;
    }
}

static int find_last_reads(Checker *self) {
    if (!(self->last_reads = PyMem_Calloc(self->registers, sizeof(Py_ssize_t)))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t at = 0; at < self->length; at++) {
        const Instruction *step = &self->code[at];
        self->last_reads[step->source] = at;
        if (step->op == ITEM_AT || step->op == SAME_AS) self->last_reads[step->number] = at;
        for (Py_ssize_t i = 0; step->op == CALL && i < step->number; i++) self->last_reads[step->registers[i]] = at;
    }
    for (Py_ssize_t i = 0; i < self->weight_count; i++) self->last_reads[self->weights[i]] = self->length;
    return 1;
}

/* Checker(instructions, roots, weights, same_value, absence) */
static PyObject *Checker_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *instructions, *weights, *same_value, *absence;
    Py_ssize_t roots;
    if (!PyArg_ParseTuple(args, "O!nO!OO", &PyTuple_Type, &instructions, &roots, &PyTuple_Type, &weights, &same_value, &absence)) {
        return NULL;
    }
    if (!is_register(0, roots)) return NULL;
    Checker *self = (Checker *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = Checker_vectorcall;
    self->instructions = Py_NewRef(instructions);
    self->same_value = Py_NewRef(same_value);
    self->absence = Py_NewRef(absence);
    self->roots = self->registers = roots;
    self->interval = 1;
    self->code = PyMem_Calloc(PyTuple_GET_SIZE(instructions) + 1, sizeof(Instruction));
    int is_sound = self->code != NULL || PyErr_NoMemory();
    while (is_sound && self->length < PyTuple_GET_SIZE(instructions)) {
        Py_ssize_t index = self->length++;
        is_sound = decode(PyTuple_GET_ITEM(instructions, index), &self->code[index], &self->registers);
    }
    if (is_sound) self->footprints = PyMem_Calloc(self->registers + LOOK_AHEAD, sizeof(Footprint));
    is_sound = is_sound && (self->footprints != NULL || PyErr_NoMemory());
    is_sound = is_sound && read_registers(weights, self->registers, &self->weights, &self->weight_count);
    if (is_sound && find_last_reads(self)) return (PyObject *)self;
    Py_DECREF(self);
    return NULL;
}

/* Both types are immutable, so like tuples they need no tp_clear: a cycle through one also runs through a dict. */
static int Checker_traverse(Checker *self, visitproc visit, void *arg) {
    Py_VISIT(self->instructions);
    Py_VISIT(self->same_value);
    Py_VISIT(self->absence);
    return 0;
}

static void Checker_dealloc(Checker *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->length; i++) {
        if (self->code[i].op == CALL) PyMem_Free(self->code[i].registers);
        PyMem_Free(self->code[i].stretch);
    }
    PyMem_Free(self->code);
    PyMem_Free(self->footprints);
    PyMem_Free(self->weights);
    PyMem_Free(self->last_reads);
    Py_XDECREF(self->instructions);
    Py_XDECREF(self->same_value);
    Py_XDECREF(self->absence);
    Py_TYPE(self)->tp_free(self);
}

/* How many instructions the summary covers. */
static PyObject *Checker_summarised(Checker *self, void *Py_UNUSED(closure)) {
    Py_ssize_t count = 0;
    for (Instruction *step = self->code; step < self->code + self->length; step++) {
        if (step->stretch) count += step->stretch->end - step;
    }
    return PyLong_FromSsize_t(count);
}

static PyGetSetDef checker_attributes[] = {{"summarised", (getter)Checker_summarised, NULL, NULL, NULL}, {NULL}};

static PyTypeObject CheckerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magi_compiler._native.Checker",
    .tp_basicsize = sizeof(Checker),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = Checker_new,
    .tp_getset = checker_attributes,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Checker, vectorcall),
    .tp_traverse = (traverseproc)Checker_traverse,
    .tp_dealloc = (destructor)Checker_dealloc,
};

/* The roots are: the function, its positional parameters, *args, its keyword-only parameters, **kwargs. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *code;      /* of the function; None for a callable that takes anything */
    PyObject *positions; /* name -> root, for the parameters that take a keyword */
    PyObject *names;     /* of the roots */
    PyObject *variants;  /* of (checker, run) */
    PyObject *miss;
    Py_ssize_t positional, roots;
    int has_args, has_kwargs;
} Dispatcher;

static int bind_keywords(Dispatcher *self, PyObject *keywords, PyObject **roots) {
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(keywords, &cursor, &name, &value);) {
        PyObject *position = PyDict_GetItemWithError(self->positions, name);
        if (position) {
            Py_ssize_t index = PyLong_AsSsize_t(position);
            if (!is_register(index, self->roots)) return -1;
            if (roots[index]) return 0;
            roots[index] = Py_NewRef(value);
        } else if (PyErr_Occurred()) return -1;
        else if (!self->has_kwargs) return 0;
        else if (PyDict_SetItem(roots[self->roots - 1], name, value) < 0) return -1;
    }
    return 1;
}

static PyObject *default_of(Dispatcher *self, PyObject *function, Py_ssize_t root) {
    if (self->code == Py_None) return NULL;
    if (root > self->positional) {
        PyObject *defaults = PyFunction_GET_KW_DEFAULTS(function);
        return defaults ? PyDict_GetItemWithError(defaults, PyTuple_GET_ITEM(self->names, root)) : NULL;
    }
    PyObject *defaults = PyFunction_GET_DEFAULTS(function);
    Py_ssize_t index = defaults ? PyTuple_GET_SIZE(defaults) - 1 - (self->positional - root) : -1;
    return index >= 0 ? PyTuple_GET_ITEM(defaults, index) : NULL;
}

/* Fills `roots` with new references. 0 means that the call is wrong, and Python is left to say how. */
static int bind(Dispatcher *self, PyObject *function, PyObject *args, PyObject *keywords, PyObject **roots) {
    Py_ssize_t given = PyTuple_GET_SIZE(args);
    if (self->code != Py_None && !(PyFunction_Check(function) && PyFunction_GET_CODE(function) == self->code)) return 0;
    if (given > self->positional && !self->has_args) return 0;
    roots[0] = Py_NewRef(function);
    for (Py_ssize_t i = 0; i < given && i < self->positional; i++) roots[1 + i] = Py_NewRef(PyTuple_GET_ITEM(args, i));
    if (self->has_args && !(roots[1 + self->positional] = PyTuple_GetSlice(args, self->positional, given))) return -1;
    if (self->has_kwargs && !(roots[self->roots - 1] = PyDict_New())) return -1;
    int status = bind_keywords(self, keywords, roots);
    for (Py_ssize_t i = 1; status > 0 && i < self->roots; i++) {
        if (!roots[i] && !(roots[i] = Py_XNewRef(default_of(self, function, i)))) status = PyErr_Occurred() ? -1 : 0;
    }
    return status;
}

static PyObject *run_first_fit(Dispatcher *self, PyObject **roots) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->variants); i++) {
        PyObject *variant = PyTuple_GET_ITEM(self->variants, i);
        PyObject *weights = check((Checker *)PyTuple_GET_ITEM(variant, 0), roots);
        if (weights != Py_None) {
            roots[self->roots] = weights;
            return weights ? PyObject_Vectorcall(PyTuple_GET_ITEM(variant, 1), roots, self->roots + 1, NULL) : NULL;
        }
        Py_DECREF(weights);
    }
    return Py_NewRef(self->miss);
}

/* dispatcher(function, args, kwargs): the result, or `miss`. */
static PyObject *Dispatcher_vectorcall(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    Dispatcher *self = (Dispatcher *)object;
    if (names || PyVectorcall_NARGS(flags) != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "a dispatcher takes a function, a tuple and a dict");
    }
    PyObject *stack[ON_STACK], **roots = take_slots(self->roots + 1, stack);
    if (!roots) return NULL;
    memset(roots, 0, (self->roots + 1) * sizeof(PyObject *));
    Py_INCREF(self); /* another thread may replace the target's dispatcher during the call */
    int status = bind(self, args[0], args[1], args[2], roots);
    PyObject *result = status < 0 ? NULL : status ? run_first_fit(self, roots) : Py_NewRef(self->miss);
    for (Py_ssize_t i = 0; i <= self->roots; i++) Py_XDECREF(roots[i]);
    return_slots(roots, stack);
    Py_DECREF(self);
    return result;
}

/* Dispatcher(code, names, positions, positional, has_args, has_kwargs, variants, miss) */
static PyObject *Dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *code, *names, *positions, *variants, *miss, *checker, *run;
    Py_ssize_t positional;
    int has_args, has_kwargs;
    if (!PyArg_ParseTuple(args, "OO!O!nppO!O", &code, &PyTuple_Type, &names, &PyDict_Type, &positions, &positional, &has_args,
                          &has_kwargs, &PyTuple_Type, &variants, &miss)) {
        return NULL;
    }
    Py_ssize_t roots = PyTuple_GET_SIZE(names);
    if (!is_register(positional, roots - has_args - has_kwargs)) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(variants); i++) {
        PyObject *variant = PyTuple_GET_ITEM(variants, i);
        if (!is_tuple(variant) || !PyArg_ParseTuple(variant, "O!O", &CheckerType, &checker, &run)) return NULL;
        if (((Checker *)checker)->roots != roots) return PyErr_Format(PyExc_ValueError, "a variant has other roots");
    }
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = Dispatcher_vectorcall;
    self->code = Py_NewRef(code);
    self->names = Py_NewRef(names);
    self->positions = Py_NewRef(positions);
    self->variants = Py_NewRef(variants);
    self->miss = Py_NewRef(miss);
    self->positional = positional;
    self->roots = roots;
    self->has_args = has_args;
    self->has_kwargs = has_kwargs;
    return (PyObject *)self;
}

static int Dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->code);
    Py_VISIT(self->names);
    Py_VISIT(self->positions);
    Py_VISIT(self->variants);
    Py_VISIT(self->miss);
    return 0;
}

static void Dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->code);
    Py_XDECREF(self->names);
    Py_XDECREF(self->positions);
    Py_XDECREF(self->variants);
    Py_XDECREF(self->miss);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magi_compiler._native.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = Dispatcher_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_traverse = (traverseproc)Dispatcher_traverse,
    .tp_dealloc = (destructor)Dispatcher_dealloc,
};

#if defined(__x86_64__)
/* These two serve `magi_compiler/cpu.py`. cpuid(leaf, subleaf) gives EAX to EDX, or zeros if the CPU lacks that leaf. */
static PyObject *cpuid(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned leaf, subleaf, a = 0, b = 0, c = 0, d = 0;
    if (!PyArg_ParseTuple(args, "II", &leaf, &subleaf)) return NULL;
    __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d);
    return Py_BuildValue("IIII", a, b, c, d);
}

/* XCR0, whose bits say which registers the system saves. Reading it faults unless CPUID reports OSXSAVE. */
static PyObject *saved_registers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    unsigned a, b, c = 0, d, low = 0, high = 0;
    __get_cpuid(1, &a, &b, &c, &d);
    if (c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return PyLong_FromUnsignedLongLong((unsigned long long)high << 32 | low);
}
#endif

static PyMethodDef functions[] = {
#if defined(__x86_64__)
    {"cpuid", cpuid, METH_VARARGS, NULL},
    {"saved_registers", saved_registers, METH_NOARGS, NULL},
#endif
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "magi_compiler._native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &CheckerType) < 0 || PyModule_AddType(module, &DispatcherType) < 0 ||
                   PyModule_AddIntMacro(module, INTERFACE_VERSION) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
