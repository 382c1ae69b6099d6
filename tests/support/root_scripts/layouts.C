// Writes edm4hep.root, with podio's layout of a collection, and clusters.root, whose baskets are smaller than clusters.
namespace edm4hep {
struct CalorimeterHitData {
  float energy, energyError, time;
};
}  // namespace edm4hep

float draw_value() { return gRandom->Exp(10); }

void write_edm4hep() {
  TFile file("edm4hep.root", "recreate");
  TTree tree("events", "");
  std::vector<edm4hep::CalorimeterHitData> hits;
  // TTree::Branch requires a compiled dictionary. For plain numbers, the emulated collection has the same layout.
  auto proxy = TClass::GetClass("vector<edm4hep::CalorimeterHitData>")->GetCollectionProxy();
  auto branch = new TBranchElement(&tree, "Hits", proxy, 32000, 99);
  tree.GetListOfBranches()->Add(branch);
  branch->SetObject(&hits);
  for (int entry = 0; entry < 50; entry++) {
    hits.resize(entry % 4);
    for (auto& hit : hits) hit = {draw_value(), draw_value(), draw_value()};
    tree.Fill();
  }
  tree.Write();
}

void write_clusters() {
  TFile file("clusters.root", "recreate");
  TTree tree("Events", "");
  float x;
  std::vector<float> v;
  tree.Branch("x", &x);
  tree.Branch("v", &v);
  tree.SetAutoFlush(3000);
  for (int entry = 0; entry < 60000; entry++) {
    if (entry % 3000 == 0) tree.SetBasketSize("*", 5000);  // ROOT enlarges the baskets after the first cluster
    x = draw_value();
    v.assign(entry % 3, draw_value());
    tree.Fill();
  }
  tree.Write();
}

void layouts() {
  write_edm4hep();
  write_clusters();
}
