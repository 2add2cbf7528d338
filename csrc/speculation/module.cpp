// forerun.speculation._trees. Its stub, _trees.pyi, documents it. Python names a tree by its sequence and a node by its
// path, and this file translates those into the forest's numbers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>

#include "forest.h"
#include "ngrams.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

template <class T> using Matrix = nb::ndarray<const T, nb::ndim<2>, nb::device::cpu>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

nb::tuple to_tuple(const Path& path) {
  nb::tuple tuple = nb::steal<nb::tuple>(PyTuple_New(path.size()));
  for (size_t place = 0; place < path.size(); place++)
    PyTuple_SetItem(tuple.ptr(), place, PyLong_FromLong(path[place]));
  return tuple;
}

struct BoundLevel : Level {
  nb::dict paths;
};

struct BoundForest : Forest {
  using Forest::Forest;
  std::vector<nb::object> sequences, records;  // by tree
  std::unordered_map<PyObject*, int> numbers;

  int number(nb::handle sequence) const { return numbers.at(sequence.ptr()); }

  std::vector<int> trees(nb::iterable some) const {
    std::vector<int> result;
    for (nb::handle sequence : some) result.push_back(number(sequence));
    return result;
  }

  BoundLevel bound(Level level) const {
    nb::dict tips;
    for (size_t row = 0; row < level.tips.size();) {
      const int tree = tree_of[level.tips[row]];
      nb::list paths;
      for (; row < level.tips.size() && tree_of[level.tips[row]] == tree; row++)
        paths.append(to_tuple(path(level.tips[row])));
      tips[sequences[tree]] = paths;
    }
    return {std::move(level), tips};
  }
};

void add_tree(BoundForest& forest, nb::object sequence, nb::object record, int max_nodes, int max_depth, double cost) {
  forest.add_tree(nb::cast<SequenceRecord&>(record), max_nodes, max_depth, cost);
  forest.numbers[sequence.ptr()] = int(forest.sequences.size());
  forest.sequences.push_back(sequence);
  forest.records.push_back(record);
}

// The part of a level that lies in each sequence's container of paths.
BoundLevel among(const BoundForest& forest, Level level, nb::dict paths) {
  auto is_missing = [&](Node tip) {
    const nb::object own = paths[forest.sequences[forest.tree_of[tip]]];
    return !nb::cast<bool>(own.attr("__contains__")(to_tuple(forest.path(tip))));
  };
  level.tips.erase(std::remove_if(level.tips.begin(), level.tips.end(), is_missing), level.tips.end());
  return forest.bound(level);
}

BoundLevel ready_level(const BoundForest& forest, int drafter, nb::dict ready) {
  return among(forest, forest.free_level(drafter, forest.trees(nb::borrow<nb::iterable>(ready))), ready);
}

BoundLevel level_at(const BoundForest& forest, int drafter, nb::dict paths) {
  Level level{drafter, {}};
  for (int tree : forest.trees(nb::borrow<nb::iterable>(paths)))
    level.tips.insert(level.tips.end(), forest.nodes(tree).begin(), forest.nodes(tree).end());
  return among(forest, level, paths);
}

void add(BoundForest& forest, const BoundLevel& level, Matrix<int64_t> tokens, Matrix<double> confidences,
         std::optional<Matrix<int64_t>> kinds, bool is_paid) {
  auto fits = [&](const auto& array) {
    return array.shape(0) == level.tips.size() && array.shape(1) == tokens.shape(1);
  };
  require(fits(tokens) && fits(confidences) && (!kinds || fits(*kinds)), "Each array needs a row for each tip.");
  std::vector<Candidates> answers(level.tips.size());
  for (size_t row = 0; row < answers.size(); row++) {
    answers[row].reserve(tokens.shape(1));
    for (size_t rank = 0; rank < tokens.shape(1); rank++) {
      const double confidence = confidences(row, rank);
      require(confidence >= 0 && confidence <= 1, "A confidence must be a probability.");
      if (tokens(row, rank) != NO_TOKEN)
        answers[row].push_back({Token(tokens(row, rank)), confidence, int(kinds ? (*kinds)(row, rank) : rank)});
    }
  }
  forest.add(level, std::move(answers), is_paid);
}

bool are_sound(Matrix<int64_t> tokens, Matrix<double> confidences, int64_t vocab_size) {
  require(tokens.shape(0) == confidences.shape(0) && tokens.shape(1) == confidences.shape(1), "The shapes differ.");
  for (size_t row = 0; row < tokens.shape(0); row++)
    for (size_t rank = 0; rank < tokens.shape(1); rank++) {
      const bool is_token = tokens(row, rank) >= NO_TOKEN && tokens(row, rank) < vocab_size;
      if (!(is_token && confidences(row, rank) >= 0 && confidences(row, rank) <= 1)) return false;
    }
  return true;
}

Noise noise_of(nb::handle draw) {
  return {nb::cast<double>(draw.attr("temperature")), nb::cast<uint64_t>(draw.attr("key"))};
}

void set_noise(BoundForest& forest, const BoundLevel& level, nb::list draws) {
  require(draws.size() == level.tips.size(), "Each tip needs a draw.");
  for (size_t row = 0; row < draws.size(); row++) forest.set_noise(level.tips[row], noise_of(draws[row]));
}

nb::list selected(BoundForest& forest, nb::list drafters) {
  nb::list trees;
  for (const std::vector<Node>& nodes : forest.selected()) {
    nb::list paths, parents, probabilities, sources;
    for (Node node : nodes) {
      const bool is_root = node == nodes[0];
      paths.append(to_tuple(forest.path(node)));
      parents.append(is_root ? -1 : std::lower_bound(nodes.begin(), nodes.end(), forest.parent[node]) - nodes.begin());
      probabilities.append(forest.probability[node]);
      sources.append(is_root ? nb::object(nb::str("")) : nb::object(drafters[forest.source(node)]));
    }
    trees.append(nb::make_tuple(paths, parents, probabilities, sources));
  }
  return trees;
}

void init_table(NgramTable* table, std::vector<Token> text, const std::vector<Token>& prompt, int shortest,
                int longest) {
  require(1 <= shortest && shortest <= longest, "The sizes of n-grams must ascend from 1 or more.");
  nb::gil_scoped_release released;
  text.push_back(NO_TOKEN);
  text.insert(text.end(), prompt.begin(), prompt.end());
  new (table) NgramTable(std::move(text), shortest, longest);
}

void look_up(nb::list queries, nb::ndarray<int64_t, nb::ndim<2>> tokens,
             nb::ndarray<double, nb::ndim<2>> confidences, nb::ndarray<int64_t, nb::ndim<2>> kinds) {
  const size_t rows = tokens.shape(0), width = tokens.shape(1);
  auto fits = [&](const auto& array) { return array.shape(0) == rows && array.shape(1) == width; };
  require(fits(confidences) && fits(kinds), "The arrays must have one shape.");
  size_t row = 0;
  for (nb::handle query : queries) {
    NgramSearch& search = nb::cast<NgramSearch&>(query[0]);
    const nb::object earlier = query[1], paths = query[2], draws = query[3];
    const AnswerIndex* answers = earlier.is_none() ? nullptr : &nb::cast<const AnswerIndex&>(earlier);
    const size_t first_row = row;
    for (nb::handle path : paths) {
      require(row < rows, "Each array needs a row for each tip.");
      const Noise noise = draws.is_none() ? Noise() : noise_of(draws[row - first_row]);
      Candidates found = search.continuations(nb::cast<Path>(path), answers, noise);
      found.resize(width, {NO_TOKEN, 0, 0});
      for (size_t rank = 0; rank < width; rank++) {
        tokens(row, rank) = found[rank].token;
        confidences(row, rank) = found[rank].confidence;
        kinds(row, rank) = found[rank].kind;
      }
      row++;
    }
  }
}

}  // namespace
}  // namespace forerun

NB_MODULE(_trees, module) {
  using namespace forerun;
  using Self = BoundForest&;
  nb::set_leak_warnings(false);  // a daemon thread may hold an engine at exit

  nb::class_<Calibration>(module, "Calibration").def(nb::init<>()).def("usual", &Calibration::usual);
  nb::class_<SequenceRecord>(module, "SequenceRecord")
      .def("__init__",
           [](SequenceRecord* record, std::vector<Token> stop_tokens, bool hot) {
             std::sort(stop_tokens.begin(), stop_tokens.end());
             new (record) SequenceRecord{stop_tokens, hot, {}};
           })
      .def_ro("hot", &SequenceRecord::hot);
  nb::class_<BoundLevel>(module, "Level").def_ro("tips", &BoundLevel::paths).def_ro("gain", &BoundLevel::gain);
  nb::class_<BoundForest>(module, "Forest")
      .def(
          "__init__",
          [](BoundForest* forest, Calibration& calibration, std::vector<double> seconds, double throughput, int batch) {
            require(seconds.size() >= 2, "A curve needs two points.");
            const double base = seconds[0];
            for (double& each : seconds) each = (each - base) * throughput;
            new (forest) BoundForest(calibration, std::move(seconds), batch);
          },
          nb::keep_alive<1, 2>())
      .def("add_tree", add_tree)
      .def("row_cost", &Forest::row_cost)
      .def("marginal_row_cost", &Forest::marginal_row_cost)
      .def("level_at", level_at)
      .def("free_level", [](Self f, int drafter, nb::iterable s) { return f.bound(f.free_level(drafter, f.trees(s))); })
      .def("ready_level", ready_level)
      .def("paid_level", [](Self f, int drafter, nb::iterable s,
                            int depth) { return f.bound(f.paid_level(drafter, f.trees(s), depth)); })
      .def("widened", [](Self f, const BoundLevel& level, int depth) { return f.bound(f.widened(level, depth)); })
      .def("add", add, "level"_a, "tokens"_a, "confidences"_a, "kinds"_a.none(), "is_paid"_a)
      .def("set_noise", set_noise)
      .def("pin", [](Self f, const BoundLevel& level) { f.pin(level); })
      .def("was_asked", [](Self f, int drafter, nb::handle s) { return f.was_asked(f.number(s), drafter); })
      .def("selected", selected)
      .def("learn", [](Self f, nb::handle s, const std::vector<Token>& written) { f.learn(f.number(s), written); });
  module.def("are_sound", are_sound);

  nb::class_<NgramTable>(module, "NgramTable").def("__init__", init_table);
  nb::class_<NgramSearch>(module, "NgramSearch")
      .def(nb::init<std::shared_ptr<const NgramTable>>())
      .def("follow", [](NgramSearch& search, nb::list tokens) {
        std::vector<Token> added;
        for (size_t at = search.tokens_read(); at < tokens.size(); at++) added.push_back(nb::cast<Token>(tokens[at]));
        if (!added.empty()) search.read(added);
      });
  nb::class_<AnswerIndex>(module, "AnswerIndex")
      .def(nb::init<int>())
      .def("add", &AnswerIndex::add)
      .def("bytes", &AnswerIndex::bytes);
  module.def("look_up", look_up, "queries"_a, "tokens"_a.noconvert(), "confidences"_a.noconvert(),
             "kinds"_a.noconvert());
}
