/* A checker's summary: a quick proof that stretches of its instructions would do what they did in an earlier call.
 *
 * Most guards walk a model that has not changed. What such an instruction finds is decided by a few words of memory: a
 * dict's version, a class's version, an object's type or field. A *stretch* of instructions is skipped if the registers
 * that it reads hold the same addresses as before and all its words are unchanged. Otherwise it is run as usual, so a
 * summary never fails a call.
 *
 * A summary owns no references. The words are compared in order, with no Python in between, and each lies in an object
 * that a register holds or that an earlier word shows to be alive. Only the two kinds of version prove that an object
 * is the same one: any other address may have been reused.
 */
#include <structmember.h>

#define SHORTEST_STRETCH 4  /* instructions */
#define LONGEST_STRETCH 128 /* which bounds what one changed dict costs */
#define MOST_WORDS 8        /* of one instruction */

typedef struct {
    int count;
    Word items[MOST_WORDS];
} Words;

static inline uint64_t content_at(uintptr_t address) {
    uint64_t content;
    memcpy(&content, (const void *)address, sizeof(content));
    return content;
}

/* Whether the stretch can be skipped. If so, its outputs are put in their registers, and their references in `*held`. */
static inline int skips(const Stretch *stretch, PyObject **values, PyObject ***held) {
    const Word *word = stretch->items, *end = word + stretch->inputs;
    for (; word < end; word++) {
        if ((uintptr_t)values[word->place] != word->content) return 0;
    }
    for (end += stretch->words; word < end; word++) {
        if (content_at(word->place) != word->content) return 0;
    }
    for (end += stretch->outputs; word < end; word++) *(*held)++ = values[word->place] = Py_NewRef((PyObject *)word->content);
    return 1;
}

/* Each `watch_` function adds the words that decide a look-up. It returns the result, borrowed, or NULL if unknown. */

static void watch(Words *words, const void *address) {
    words->items[words->count++] = (Word){(uintptr_t)address, content_at((uintptr_t)address)};
}

static PyObject *watch_pointer(Words *words, const void *address) { return watch(words, address), *(PyObject **)address; }

/* A class has a version once a name has been looked up in it. Any change to it or to a base resets that to 0. */
static PyObject *watch_class(Words *words, PyTypeObject *type, PyObject *name, int *is_known) {
    PyObject *member = _PyType_Lookup(type, name);
    watch(words, &type->tp_version_tag);
    /* An object of a class that is defined in Python could become a descriptor later. */
    const int may_change = member && (PyType_HasFeature(Py_TYPE(member), Py_TPFLAGS_HEAPTYPE) || PyModule_Check(member));
    if (!type->tp_version_tag || may_change) *is_known = 0;
    return member;
}

/* `*is_known` is cleared unless NULL means that the key is absent. */
static PyObject *watch_dict(Words *words, PyObject *dict, PyObject *key, int *is_known) {
    if (!is_plain_dict(dict) || !PyUnicode_CheckExact(key)) return *is_known = 0, NULL;
    watch(words, &((PyDictObject *)dict)->ma_version_tag);
    PyObject *item = PyDict_GetItemWithError(Py_NewRef(dict), key); /* another key's `__eq__` may do anything */
    Py_DECREF(dict);
    if (!item && PyErr_Occurred()) PyErr_Clear(), *is_known = 0;
    return item;
}

static PyObject *watch_tuple(Words *words, PyObject *tuple, PyObject *key) {
    const Py_ssize_t index = PyLong_CheckExact(key) ? PyNumber_AsSsize_t(key, NULL) : -1;
    if (index < 0 || index >= Py_SIZE(tuple)) return NULL;
    watch(words, &((PyVarObject *)tuple)->ob_size);
    return watch_pointer(words, &((PyTupleObject *)tuple)->ob_item[index]);
}

/* The attribute behind one of CPython's own data descriptors. */
static PyObject *watch_field(Words *words, PyObject *owner, PyObject *descriptor) {
    const int is_member = Py_IS_TYPE(descriptor, &PyMemberDescr_Type);
    if (!is_member && !Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) return NULL;
    if (!PyObject_TypeCheck(owner, PyDescr_TYPE(descriptor))) return NULL;
    if (is_member) {
        const PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
        return member->type == T_OBJECT || member->type == T_OBJECT_EX ? watch_pointer(words, (char *)owner + member->offset) : NULL;
    }
    const char *name = ((PyGetSetDescrObject *)descriptor)->d_getset->name;
    if (PyDescr_TYPE(descriptor) == &PyBaseObject_Type && !strcmp(name, "__class__")) return (PyObject *)Py_TYPE(owner);
    if (PyFunction_Check(owner) && !strcmp(name, "__code__")) return watch_pointer(words, &((PyFunctionObject *)owner)->func_code);
    if (PyFunction_Check(owner) && !strcmp(name, "__defaults__")) return watch_pointer(words, &((PyFunctionObject *)owner)->func_defaults);
    if (PyCell_Check(owner) && !strcmp(name, "cell_contents")) return watch_pointer(words, &((PyCellObject *)owner)->ob_ref);
    PyObject **members = strcmp(name, "__dict__") || PyType_Check(owner) ? NULL : _PyObject_GetDictPtr(owner);
    return members ? watch_pointer(words, members) : NULL;
}

/* This follows `__getattribute__` of `object`, of modules and of `type`, as far as no code of the user's would run. */
static PyObject *watch_attribute(Words *words, PyObject *owner, PyObject *name) {
    static PyObject *getter_name;
    if (!getter_name && !(getter_name = PyUnicode_InternFromString("__getattribute__"))) return PyErr_Clear(), NULL;
    if (!PyUnicode_CheckExact(name)) return NULL;
    int is_known = 1;
    PyObject *getter = _PyType_Lookup(Py_TYPE(owner), getter_name), *member = watch_class(words, Py_TYPE(owner), name, &is_known);
    if (!is_known || !getter || !Py_IS_TYPE(getter, &PyWrapperDescr_Type)) return NULL;
    const getattrofunc get = (getattrofunc)((PyWrapperDescrObject *)getter)->d_wrapped;
    const int is_class = PyType_Check(owner);
    if (is_class ? get != PyType_Type.tp_getattro : get != PyObject_GenericGetAttr && get != PyModule_Type.tp_getattro) return NULL;
    if (member && Py_TYPE(member)->tp_descr_set) return watch_field(words, owner, member);
    if (is_class) {
        PyObject *found = watch_class(words, (PyTypeObject *)owner, name, &is_known);
        if (!is_known || !found) return NULL;
        return PyFunction_Check(found) || Py_IS_TYPE(found, &PyProperty_Type) || !Py_TYPE(found)->tp_descr_get ? found : NULL;
    }
    PyObject *of_class = member && !Py_TYPE(member)->tp_descr_get ? member : NULL, **members = _PyObject_GetDictPtr(owner);
    if (!members || !watch_pointer(words, members)) return NULL;
    watch(words, &(*members)->ob_type);
    PyObject *own = watch_dict(words, *members, name, &is_known);
    return !is_known ? NULL : own ? own : of_class;
}

/* Whether these words decide that the instruction holds, or loads `loaded`. `has_type` spares the word of a dict's. */
static int watch_instruction(Words *words, const Instruction *step, PyObject **values, PyObject *loaded, int has_type) {
    PyObject *value = values[step->source];
    switch (step->op) {
    case CONST: case IS: case SAME_AS: return 1;
    case SAME_VALUE: return value == step->operand;
    }
    if (!(has_type && is_plain_dict(value))) watch(words, &value->ob_type);
    int is_known = 1;
    switch (step->op) {
    case TYPE_IS: return (PyObject *)Py_TYPE(value) == step->operand;
    case APPLY: return step->operand == (PyObject *)&PyType_Type && (PyObject *)Py_TYPE(value) == loaded;
    case ATTR: return watch_attribute(words, value, step->operand) == loaded;
    case HAS_ATTR: return watch_attribute(words, value, step->operand) != NULL;
    case CONTAINS: return watch_dict(words, value, step->operand, &is_known) != NULL;
    case LACKS: return !watch_dict(words, value, step->operand, &is_known) && is_known;
    case ITEM:
        if (PyTuple_CheckExact(value)) return watch_tuple(words, value, step->operand) == loaded;
        return watch_dict(words, value, step->operand, &is_known) == loaded;
    case LENGTH:
        if (is_plain_dict(value)) return watch(words, &((PyDictObject *)value)->ma_used), PyDict_GET_SIZE(value) == step->number;
        if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return 0;
        return watch(words, &((PyVarObject *)value)->ob_size), Py_SIZE(value) == step->number;
    default: return 0;
    }
}

/* A stretch while it is being made. */
typedef struct {
    Py_ssize_t start, first_register;
    int input_count, word_count;
    Word inputs[2 * LONGEST_STRETCH], words[MOST_WORDS * LONGEST_STRETCH];
    char is_from_dict[LONGEST_STRETCH]; /* for each of its registers: the dict's version shows that it is the same object */
} Draft;

static void add_once(Word *items, int *count, Word item) {
    for (int i = *count; i-- > 0;) {
        if (items[i].place == item.place && items[i].content == item.content) return;
    }
    items[(*count)++] = item;
}

static void add_input(Draft *draft, PyObject **values, Py_ssize_t index) {
    if (index < draft->first_register) add_once(draft->inputs, &draft->input_count, (Word){index, (uintptr_t)values[index]});
}

/* Add an instruction, unless it cannot be watched or found something else for the last summary, and so will again. */
static int extend(Draft *draft, Instruction *step, PyObject **values, Py_ssize_t filled) {
    PyObject *value = values[step->source], *loaded = step->op <= LAST_LOAD ? values[filled] : NULL;
    const int has_type = step->source >= draft->first_register && draft->is_from_dict[step->source - draft->first_register];
    Words words = {0};
    if (!watch_instruction(&words, step, values, loaded, has_type)) return 0;
    const uint64_t last = words.count ? words.items[words.count - 1].content : 0;
    const uint64_t before = step->outcome, of_source = step->op == CONST ? 0 : (uintptr_t)value;
    step->outcome = of_source + 3 * (uintptr_t)loaded + (step->op == TYPE_IS || step->op == APPLY ? 0 : 5 * last);
    if (step->outcome != before) return 0;
    if (step->op != CONST) add_input(draft, values, step->source);
    if (step->op == SAME_AS) add_input(draft, values, step->number);
    for (int i = 0; i < words.count; i++) add_once(draft->words, &draft->word_count, words.items[i]);
    if (loaded) draft->is_from_dict[filled - draft->first_register] = step->op == ITEM && is_plain_dict(value);
    return 1;
}

/* End the draft before instruction `end`. Without the memory for a stretch, its instructions are run as usual. */
static void finish(Checker *self, const Draft *draft, PyObject **values, Py_ssize_t end, Py_ssize_t filled) {
    if (end - draft->start < SHORTEST_STRETCH) return;
    int outputs = 0;
    for (Py_ssize_t i = draft->first_register; i < filled; i++) outputs += self->last_reads[i] >= end;
    Stretch *stretch = PyMem_Malloc(sizeof(Stretch) + (draft->input_count + draft->word_count + outputs) * sizeof(Word));
    if (!stretch) return;
    *stretch = (Stretch){self->code + end, filled, draft->input_count, draft->word_count, outputs};
    Word *item = stretch->items;
    for (int i = 0; i < draft->input_count; i++) *item++ = draft->inputs[i];
    for (int i = 0; i < draft->word_count; i++) *item++ = draft->words[i];
    for (Py_ssize_t i = draft->first_register; i < filled; i++) {
        if (self->last_reads[i] >= end) *item++ = (Word){i, (uintptr_t)values[i]};
    }
    PyMem_Free(self->code[draft->start].stretch);
    self->code[draft->start].stretch = stretch;
}

/* Replace the summary by one of a call that has just passed, and in which every instruction has run. */
static void summarise(Checker *self, PyObject **values) {
    Draft *draft = PyMem_New(Draft, 1);
    if (!draft) return;
    for (Py_ssize_t at = 0; at < self->length; at++) PyMem_Free(self->code[at].stretch), self->code[at].stretch = NULL;
    for (Py_ssize_t at = 0, filled = self->roots; at < self->length;) {
        draft->start = at, draft->first_register = filled, draft->input_count = draft->word_count = 0;
        const Py_ssize_t limit = Py_MIN(at + LONGEST_STRETCH, self->length);
        while (at < limit && extend(draft, &self->code[at], values, filled)) filled += self->code[at++].op <= LAST_LOAD;
        finish(self, draft, values, at, filled);
        if (at < limit) filled += self->code[at++].op <= LAST_LOAD;
    }
    PyMem_Free(draft);
}
