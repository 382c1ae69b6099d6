// Writes ntuples in many storage forms, and describes files as ROOT reads them. Both use the working directory.
//   root -l -b -q 'forms.C("write")'   prints one line per form: file, tree, flowmorph's feature name, ROOT's name
//   root -l -b -q 'forms.C("read")'    runs the jobs in jobs.txt (see run_jobs), and prints their results
#include <ROOT/RNTupleImporter.hxx>
#include <ROOT/RNTupleParallelWriter.hxx>
using namespace ROOT;
using std::string;
using std::vector;

struct Hit {
  float plain;
  Double32_t ranged;  //[-pi,pi,20]
  Float16_t cut;      //[0,0,8]
  Double32_t row[3];  //[0,2,16]
  float fixed[2];
};
struct Event {
  float plain;
  Float16_t row[3];  //[0,2,14]
  int n;
  vector<float> list;
  vector<Hit> hits;
};

const int ENTRY_COUNT = 60;
string current_file;

// The branch buffers. `n` is the length of the variable-length arrays.
float x, xs[24];
double xs_double[24];
int n;
vector<float> v;
vector<vector<float>> vv;

void draw_entry() {
  x = gRandom->Gaus(0.5, 0.1);
  n = gRandom->Integer(4);
  for (int i = 0; i < 24; i++) {
    xs[i] = gRandom->Gaus(0.5, 0.1);
    if (i == 1) xs[i] = -xs[i];  // tests the sign bit of packed floats
    xs_double[i] = xs[i];
  }
  v.assign(xs, xs + n);
  vv.assign(gRandom->Integer(3), v);
}

void print_form(string feature = "x", string formula = "", string tree = "Events") {
  if (formula.empty()) formula = feature;
  printf("%s\t%s\t%s\t%s\n", current_file.c_str(), tree.c_str(), feature.c_str(), formula.c_str());
}

const char* set_current_file(string stem) {
  current_file = stem + ".root";
  return current_file.c_str();
}

TTree* make_tree(const char* name = "Events") {
  auto tree = new TTree(name, "");
  tree->Branch("x", &x);
  tree->Branch("n", &n);
  tree->Branch("xs", xs, "xs[n]/F");
  tree->Branch("v", &v);
  return tree;
}

TTree* fill_tree(TTree* tree, std::function<void()> set_buffers = [] {}, int entry_count = ENTRY_COUNT) {
  for (int entry = 0; entry < entry_count; entry++) {
    draw_entry();
    set_buffers();
    tree->Fill();
  }
  return tree;
}

// Each file also gets a histogram, which its copy must preserve.
void write_file(string stem, std::function<void(TFile&)> write_contents, int compression = 101) {
  TFile file(set_current_file(stem), "recreate", "", compression);
  write_contents(file);
  TH1F histogram("beside", "", 5, 0, 1);
  histogram.Fill(0.3);
  histogram.Write();
}

// Moves the end of the file to `end`, which makes a large sparse file.
void extend_sparsely(TFile& file, Long64_t end) {
  auto free_segment = (TFree*)file.GetListOfFree()->Last();
  free_segment->SetFirst(end);
  free_segment->SetLast(end < 2000000000 ? 2000000000 : end + 1000000000);
  file.SetEND(end);
}

// Adds the members that follow the leaves in the tree's record: aliases, an index, a TBranchRef and user info.
void add_trailing_members(TTree* tree) {
  tree->SetAlias("twice", "2 * x");
  tree->SetAlias("thrice", "3 * x");
  tree->BuildIndex("Entry$ * 7");
  tree->BranchRef();
  auto map = new TMap;
  auto shared = new TObjString("shared");
  map->Add(new TObjString("a"), shared);
  map->Add(new TObjString("b"), new TObjString("B"));
  auto histogram = new TH1F("inside", "", 3, 0, 1);
  histogram->SetDirectory(nullptr);
  for (TObject* item : vector<TObject*>{map, new TObjString("after"), new TParameter<double>("lumi", 59.8), histogram})
    tree->GetUserInfo()->Add(item);
}

void write_branch_types() {
  write_file("leaves", [](TFile&) {
    auto tree = make_tree();
    const char* leaf_lists[] = {
        "dbl/D", "fixed[3]/F", "matrix[2][3]/F", "rows[n][3]/F",
        "f16/f", "f16_cut/f[0,0,10]", "f16_range/f[-1,2,12]", "f16_list[n]/f[0,0,10]", "f16_bits[n]/f[0,0,16]",
        "f16_fixed[3]/f[-1,1,20]", "f16_plain[n]/f",
        "d32/d", "d32_list[n]/d[-2,2,20]", "d32_fixed[3]/d[0,0,9]", "d32_pi[n]/d[-pi,pi]", "d32_rows[n][2]/d[-2,2,24]"};
    for (string leaf_list : leaf_lists) {
      string name = leaf_list.substr(0, leaf_list.find_first_of("[/"));
      tree->Branch(name.c_str(), name[0] == 'd' ? (void*)xs_double : xs, leaf_list.c_str(), 256);
      print_form(name);
    }
    tree->Branch("count", &n, "count/I");
    fill_tree(tree)->Write();
    for (auto name : {"count", "x", "xs", "v"}) print_form(name);
  });
  write_file("only_packed", [](TFile&) {
    auto tree = new TTree("Events", "");
    tree->Branch("x", xs, "x/f[0,1,16]");
    fill_tree(tree)->Write();
    print_form();
  });
  write_file("leaf_lists", [](TFile&) {
    struct { float a; int k; float row[3]; float list[3]; } mixed;
    auto tree = make_tree();
    tree->Branch("Photon", xs, "r9/F:pt/F", 128);
    tree->Branch("mixed", &mixed, "a/F:k/I:row[3]/F:list[k]/F", 256);
    tree->Branch("outer", xs, "first/F:rest[n]/F");
    fill_tree(tree, [&] { mixed = {x, n, {xs[0], xs[1], xs[2]}, {xs[3], xs[4], xs[5]}}; })->Write();
    for (auto name : {"Photon.r9", "Photon.pt", "mixed.a", "mixed.row", "mixed.list", "outer.rest"}) print_form(name);
  });
  write_file("objects", [](TFile&) {
    Math::PtEtaPhiMVector lead, sub, dotted;
    vector<Math::XYZTVector> jets;
    vector<double> doubles;
    RVecF rvec;
    TClonesArray clones("TParameter<float>");
    auto tree = make_tree();
    tree->Branch("lead", &lead);
    tree->Branch("sub", &sub);
    tree->Branch("dotted.", &dotted);
    tree->Branch("Jets", &jets);
    tree->Branch("doubles", &doubles);
    tree->Branch("rvec", &rvec);
    tree->Branch("clones", &clones);
    tree->Branch("ElAuxDyn.f1", &v);
    fill_tree(tree, [&] {
      lead.SetPt(xs[0]);
      sub.SetPt(xs[2]);
      dotted.SetPt(xs[3]);
      jets.assign(n, {x, 0, 0, 1});
      doubles.assign(xs_double, xs_double + n);
      rvec = RVecF(v.begin(), v.end());
      clones.Clear();
      for (int i = 0; i < n; i++) new (clones[i]) TParameter<float>("", xs[i]);
    })->Write();
    for (string name : {"lead", "sub", "dotted"}) print_form(name + ".fCoordinates.fPt");
    for (auto name : {"doubles", "rvec", "Jets.fCoordinates.fX", "clones.fVal", "ElAuxDyn.f1"}) print_form(name);
  });
  write_file("members", [](TFile&) {
    Event event;
    auto tree = new TTree("Events", "");
    tree->Branch("event.", &event);
    fill_tree(tree, [&] {
      Hit hit = {x, xs_double[1], xs[1], {xs_double[2], xs_double[3], xs_double[4]}, {x, xs[5]}};
      event = {x, {xs[2], xs[3], xs[4]}, n, v, vector<Hit>(n, hit)};
    })->Write();
    for (string name : {"plain", "row", "list", "hits.plain", "hits.ranged", "hits.cut", "hits.row", "hits.fixed"})
      print_form("event." + name);
  });
  write_file("nested", [](TFile&) {
    auto tree = make_tree();
    tree->Branch("vv", &vv);
    fill_tree(tree)->Write();
    print_form("vv");
  });
}

void write_tree_layouts() {
  for (int compression : {0, 109, 207, 404, 505}) {
    write_file(Form("compression_%d", compression), [](TFile&) { fill_tree(make_tree())->Write(); }, compression);
    print_form("xs");
  }
  write_file("empty", [](TFile&) { make_tree()->Write(); });
  print_form("xs");
  write_file("embedded", [](TFile& file) { file.WriteTObject(fill_tree(make_tree())); });
  print_form("xs");
  write_file("tntuple", [](TFile&) {
    TNtuple ntuple("Events", "", "x:y");
    for (int entry = 0; entry < ENTRY_COUNT; entry++) {
      draw_entry();
      ntuple.Fill(x, n);
    }
    ntuple.Write();
    print_form();
  });
  write_file("cycles", [](TFile&) {
    auto tree = make_tree();
    for (int cycle : {1, 2}) fill_tree(tree)->Write();
    print_form("v");
  });
  write_file("decorated", [](TFile&) {
    auto tree = fill_tree(make_tree(), [] {}, 900);
    add_trailing_members(tree);
    tree->Write();
    print_form("xs");
  });
  write_file("directories", [](TFile& file) {
    for (string name : {"DF_1", "DF_2"}) {
      file.mkdir(name.c_str())->mkdir("deep")->cd();
      fill_tree(make_tree("O2"))->Write();
      print_form("xs", "", name + "/deep/O2");
    }
    file.cd();
  });
  write_file("systematics", [](TFile&) {
    for (auto name : {"nominal", "up"}) {
      fill_tree(make_tree(name))->Write();
      print_form("v", "", name);
    }
  });
  write_file("stored_friend", [](TFile&) {
    auto friend_tree = fill_tree(make_tree("Kinematics"));
    auto tree = new TTree("Events", "");
    tree->Branch("local", &x);
    fill_tree(tree)->AddFriend(friend_tree);
    friend_tree->Write();
    tree->Write();
    for (auto name : {"local", "x", "Kinematics.xs", "v"}) print_form(name);
  });
  write_file("updated", [](TFile&) {
    for (auto name : {"Events", "deleted"}) fill_tree(make_tree(name))->Write();
    print_form("xs");
  });
  {
    TFile file(current_file.c_str(), "update");
    file.Delete("deleted;*");
  }
  {
    TFile file(set_current_file("reproducible") + TString("?reproducible=name"), "recreate");
    fill_tree(make_tree())->Write();
    print_form();
  }

  TFileMerger merger(false, false);
  merger.OutputFile(set_current_file("merged"));
  merger.AddFile("cycles.root", false);
  merger.AddFile("updated.root", false);
  merger.Merge();
  print_form("xs");

  auto draw_x = [] {
    draw_entry();
    return x;
  };
  auto frame = RDataFrame(ENTRY_COUNT).Define("x", draw_x).Define("v", [] { return RVecF(n, x); });
  ROOT::RDF::RSnapshotOptions ttree_options;
  ttree_options.fAutoFlush = 25;
  frame.Snapshot("Events", set_current_file("snapshot"), {"x", "v"}, ttree_options);
  for (auto name : {"x", "v"}) print_form(name);
  ROOT::RDF::RSnapshotOptions rntuple_options;
  rntuple_options.fOutputFormat = ROOT::RDF::ESnapshotOutputFormat::kRNTuple;
  frame.Snapshot("Events", set_current_file("rn_snapshot"), {"x", "v"}, rntuple_options);
  for (auto name : {"x", "v"}) print_form(name);
}

std::unique_ptr<RNTupleModel> make_model() {
  auto model = RNTupleModel::Create();
  model->MakeField<float>("x");
  model->MakeField<vector<float>>("v");
  return model;
}

// Writes three clusters in two cluster groups.
void fill_rntuple(RNTupleWriter& writer, std::function<void(const REntry&)> set_fields = [](auto&) {}) {
  for (int i = 0; i < ENTRY_COUNT; i++) {
    auto& entry = writer.GetModel().GetDefaultEntry();
    draw_entry();
    *entry.GetPtr<float>("x") = x;
    *entry.GetPtr<vector<float>>("v") = v;
    set_fields(entry);
    writer.Fill();
    if (i % 25 == 24) writer.CommitCluster(/* commitClusterGroup = */ i == 49);
  }
}

void write_rntuple_field_types() {
  auto model = make_model();
  model->MakeField<double>("dbl");
  model->MakeField<std::array<float, 2>>("fixed");
  model->MakeField<RVecF>("rvec");
  model->MakeField<vector<vector<float>>>("vv");
  model->MakeField<std::optional<float>>("maybe");
  for (string name : {"half", "cut", "quantized"}) {
    auto field = std::make_unique<RField<float>>(name);
    if (name == "half") field->SetHalfPrecision();
    if (name == "cut") field->SetTruncated(20);
    if (name == "quantized") field->SetQuantized(16, {-1, 2});
    model->AddField(std::move(field));
  }
  auto writer = RNTupleWriter::Recreate(std::move(model), "Events", set_current_file("rn_fields"));
  fill_rntuple(*writer, [](const REntry& entry) {
    for (auto name : {"half", "cut", "quantized"}) *entry.GetPtr<float>(name) = x;
    *entry.GetPtr<double>("dbl") = x;
    *entry.GetPtr<std::array<float, 2>>("fixed") = {x, xs[0]};
    *entry.GetPtr<RVecF>("rvec") = RVecF(n, x);
    *entry.GetPtr<vector<vector<float>>>("vv") = vv;
    *entry.GetPtr<std::optional<float>>("maybe") = n ? std::optional(x) : std::nullopt;
  });
  for (auto name : {"x", "dbl", "fixed", "rvec", "vv", "maybe", "half", "cut", "quantized"}) print_form(name);
}

void write_rntuples() {
  for (int compression : {0, 101, 207, 404, 505}) {
    RNTupleWriteOptions options;
    options.SetCompression(compression);
    options.SetEnablePageChecksums(compression != 404);
    auto path = set_current_file(Form("rn_%d", compression));
    fill_rntuple(*RNTupleWriter::Recreate(make_model(), "Events", path, options));
    print_form("v");
  }
  write_file("rn_appended", [](TFile& file) { fill_rntuple(*RNTupleWriter::Append(make_model(), "Events", file)); });
  print_form("v");
  write_file("rn_directory", [](TFile& file) {
    fill_rntuple(*RNTupleWriter::Append(make_model(), "Events", *file.mkdir("a")));
    print_form("v", "", "a/Events");
  });
  write_rntuple_field_types();
  for (bool after_first_cluster : {false, true}) {  // when the field `late` is added
    auto path = set_current_file(after_first_cluster ? "rn_later" : "rn_late");
    auto writer = RNTupleWriter::Recreate(make_model(), "Events", path);
    if (after_first_cluster) fill_rntuple(*writer);
    auto updater = writer->CreateModelUpdater();
    updater->BeginUpdate();
    updater->MakeField<vector<float>>("late");
    updater->CommitUpdate();
    fill_rntuple(*writer, [](const REntry& entry) { *entry.GetPtr<vector<float>>("late") = v; });
    if (!after_first_cluster)
      for (auto name : {"v", "late"}) print_form(name);
  }
  {
    auto model = RNTupleModel::CreateBare();
    model->MakeField<float>("x");
    auto writer = RNTupleParallelWriter::Recreate(std::move(model), "Events", set_current_file("rn_parallel"));
    auto context = writer->CreateFillContext();
    auto entry = context->CreateEntry();
    for (int i = 0; i < ENTRY_COUNT; i++) {
      draw_entry();
      *entry->GetPtr<float>("x") = x;
      context->Fill(*entry);
    }
    print_form();
  }
  auto importer = Experimental::RNTupleImporter::Create("snapshot.root", "Events", set_current_file("rn_imported"));
  importer->SetIsQuiet(true);
  importer->Import();
  print_form("v");
}

void write_large_files() {
  write_file("big_autosaved", [](TFile& file) {  // the streamers are written below 2 GB, and the tree above
    auto tree = fill_tree(make_tree());
    tree->AutoSave();
    extend_sparsely(file, 2500000000);
    fill_tree(tree)->Write();
    print_form("xs");
  });
  write_file("big_early_tree", [](TFile& file) {  // the tree, its directory and the streamers all have 32-bit keys
    file.mkdir("a")->cd();
    auto tree = make_tree();
    tree->Branch("packed", xs_double, "packed[n]/d[-2,2,20]");
    add_trailing_members(fill_tree(tree, [] {}, 900));
    file.Write();
    file.cd();
    extend_sparsely(file, 5000000000);
    for (auto name : {"packed", "v"}) print_form(name, "", "a/Events");
  });
  write_file("big_late", [](TFile& file) {
    extend_sparsely(file, 2100000000);
    fill_tree(make_tree())->Write();
    print_form("v");
  });
  write_file("big_rntuple", [](TFile& file) {
    fill_rntuple(*RNTupleWriter::Append(make_model(), "Events", file));
    extend_sparsely(file, 2500000000);
    print_form("v");
  });
  // The copy crosses 2 GB in its baskets, its tree, its metadata or its key lists, or stays just below.
  for (int margin : {100, 900, 1700, 2500, 3300, 9000}) {
    string stem = Form("big_crossing_%d", margin);
    write_file(stem, [](TFile&) { fill_tree(make_tree())->Write(); });  // only to measure the size
    auto size = TFile(current_file.c_str()).GetEND();
    write_file(stem, [&](TFile& file) {
      extend_sparsely(file, 2000000000 - size - margin + file.GetEND());
      fill_tree(make_tree())->Write();
    });
    print_form("xs");
  }
}

// These files have separate tests, so they print no form.
void write_special_cases() {
  write_file("no_branches", [](TFile&) { TTree("Events", "").Write(); });
  write_file("indexed_friend", [](TFile&) {
    auto friend_tree = fill_tree(make_tree("Kinematics"));
    auto tree = new TTree("Events", "");
    friend_tree->BuildIndex("Entry$");
    tree->Branch("n", &n);
    fill_tree(tree)->AddFriend(friend_tree);
    friend_tree->Write();
    tree->Write();
  });
  write_file("far_friend", [](TFile&) {
    auto tree = new TTree("Events", "");
    tree->Branch("local", &x);
    fill_tree(tree)->AddFriend("far=Events", "compression_0.root");
    tree->Write();
  });
  write_file("duplicates", [](TFile&) {
    auto tree = make_tree();
    tree->Branch("x", xs, "x/F");
    tree->Branch("v", &v);
    fill_tree(tree)->Write();
  });
  TFile open_file("open.root", "recreate");
  fill_tree(make_tree())->AutoSave("FlushBaskets");
  open_file.Flush();
  gSystem->CopyFile("open.root", "never_closed.root");
}

// Returns the values of `formula` as JSON, with one list per entry.
string evaluate_formula(TTree* tree, string formula) {
  auto branch = (TBranch*)tree->GetListOfBranches()->FindObject(formula.c_str());
  if (branch && formula.find('.') != string::npos) {  // TTreeFormula parses a dot as member access
    std::replace(formula.begin(), formula.end(), '.', '_');
    branch->SetName(formula.c_str());
    ((TLeaf*)branch->GetListOfLeaves()->At(0))->SetName(formula.c_str());
  }
  TTreeFormula reader("f", formula.c_str(), tree);
  string json;
  for (Long64_t entry = 0; entry < tree->GetEntries(); entry++) {
    tree->LoadTree(entry);
    json += entry ? ",[" : "[";
    int size = reader.GetNdata();
    for (int i = 0; i < size; i++) json += Form(i ? ",%.17g" : "%.17g", reader.EvalInstance(i));
    json += "]";
  }
  return "[" + json + "]";
}

void print_result(string name, string json) {
  std::replace(json.begin(), json.end(), '\n', ' ');
  printf("%s\t%s\n", name.c_str(), json.c_str());
}

void describe_rntuple(RNTuple& anchor, string name) {
  auto reader = RNTupleReader::Open(anchor);
  std::ostringstream rows;
  rows.precision(17);
  for (auto entry : *reader) {
    if (entry) rows << ",";
    reader->Show(entry, rows);
  }
  print_result(name, "[" + rows.str() + "]");
}

// Prints the size and a checksum of each leaf, and the trailing members.
void describe_tree(TTree* tree, string name) {
  int leaf_index = 0;
  for (auto leaf : TRangeDynCast<TLeaf>(tree->GetListOfLeaves())) {
    double byte_count = 0, checksum = 0;
    for (Long64_t entry = 0; entry < tree->GetEntries(); entry++) {
      byte_count += leaf->GetBranch()->GetEntry(entry);
      if (leaf->IsA() == TLeafElement::Class()) continue;
      for (int i = 0; i < leaf->GetLen(); i++) checksum += (entry + i) * leaf->GetValue(i);
    }
    print_result(name + Form(" leaf %d ", leaf_index++) + leaf->GetTitle(), Form("[%.17g,%.17g]", byte_count, checksum));
  }
  for (auto list : {tree->GetUserInfo(), tree->GetListOfAliases()})
    if (list) print_result(name + " " + list->GetName(), TBufferJSON::ConvertToJSON(list).Data());
  if (tree->GetTreeIndex())
    print_result(name + " index", Form("[%lld,%d]", tree->GetEntryNumberWithIndex(77), tree->GetBranchRef() != nullptr));
}

void describe_directory(TDirectory* directory, string prefix) {
  for (auto key : TRangeDynCast<TKey>(directory->GetListOfKeys())) {
    string name = prefix + key->GetName() + ";" + std::to_string(key->GetCycle());
    if (string(key->GetClassName()) == "ROOT::RNTuple") {
      describe_rntuple(*key->ReadObject<RNTuple>(), name);
      continue;
    }
    auto object = key->ReadObj();
    if (auto subdirectory = dynamic_cast<TDirectory*>(object)) {
      describe_directory(subdirectory, prefix + key->GetName() + "/");
    } else if (auto tree = dynamic_cast<TTree*>(object)) {
      describe_tree(tree, name);
      delete tree;
    } else {
      print_result(name, TBufferJSON::ConvertToJSON(object).Data());
    }
  }
}

// Merges `input` with itself, as hadd does.
void merge_twice(const char* output, const char* input) {
  TFileMerger merger(false, false);
  merger.OutputFile(output, "recreate", TFile(input).GetCompressionSettings());
  if (!(merger.AddFile(input, false) && merger.AddFile(input, false) && merger.Merge())) Error("merge", "failed");
}

// Each line has tab-separated fields: "merge OUTPUT INPUT", "values FILE TREE FORMULA" or "describe FILE".
void run_jobs() {
  std::ifstream jobs("jobs.txt");
  for (string line; std::getline(jobs, line);) {
    vector<string> fields = Split(line, "\t");
    string action = fields[0], path = fields[1];
    if (action == "merge") {
      merge_twice(path.c_str(), fields[2].c_str());
      continue;
    }
    TFile file(path.c_str());
    if (action == "values") {
      string tree_name = fields[2], formula = fields[3];
      print_result(path + ":" + tree_name + ":" + formula, evaluate_formula(file.Get<TTree>(tree_name.c_str()), formula));
      continue;
    }
    describe_directory(&file, path + ":");
    for (auto streamer : *file.GetStreamerInfoList()) print_result(path + ":streamer " + streamer->GetName(), "true");
  }
}

void forms(string action) {
  gRandom->SetSeed(1);
  if (action == "read") {
    run_jobs();
    return;
  }
  write_branch_types();
  write_tree_layouts();
  write_rntuples();
  write_large_files();
  write_special_cases();
}
