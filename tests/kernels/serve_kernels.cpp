// Runs the entry points of the kernel source KERNELS for tests/emulated.py, which describes the messages.
#include KERNELS

#include <cstdio>
#include <vector>

namespace {

void receive(void* into, size_t bytes) {
  if (fread(into, 1, bytes, stdin) != bytes) exit(0);
}

int64_t number() {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

std::vector<int64_t> numbers() {
  std::vector<int64_t> values(number());
  receive(values.data(), values.size() * sizeof(int64_t));
  return values;
}

void serve_one_call() {
  const Entry entry = named_entries()[number()].entry;
  const int64_t threads = number();
  const std::vector<int64_t> parameters = numbers(), lengths = numbers();
  std::vector<std::vector<char>> storages;
  for (int64_t length : lengths) receive(storages.emplace_back(length).data(), length);
  std::vector<std::vector<int64_t>> rows(number());
  std::vector<Operand> operands;
  for (auto& row : rows) {
    row = numbers();
    const int64_t rank = (row.size() - 2) / 2, *sizes = row.data() + 2;
    operands.push_back({row[0] < 0 ? nullptr : storages[row[0]].data() + row[1], rank, sizes, sizes + rank});
  }
  const Call call{operands.data(), int64_t(operands.size()), parameters.data(), threads};
  putchar(entry(&call));
  for (const auto& storage : storages) fwrite(storage.data(), 1, storage.size(), stdout);
}

}  // namespace

int main() {
  for (const NamedEntry* each = named_entries(); each->name; each++) printf("%s ", each->name);
  putchar('\n');
  while (fflush(stdout) == 0) serve_one_call();
}
