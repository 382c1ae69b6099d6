// Writes a tree with a stored friend, a leaf list, and two split objects whose member branches have identical names.
#include <Math/Vector4D.h>
void names() {
  TFile file("names.root", "recreate");
  TTree events("Events", "");
  TTree kinematics("Kinematics", "");
  float r9, pt, photon[2];
  int event;
  ROOT::Math::PtEtaPhiMVector lead, second;
  kinematics.Branch("pt", &pt);
  events.Branch("event", &event);
  events.Branch("r9", &r9);
  events.Branch("Photon", photon, "shape/F:energy/F");
  events.Branch("lead", &lead);
  events.Branch("second", &second);
  for (event = 0; event < 50; ++event) {
    r9 = photon[0] = 0.4 + 0.004 * event;
    pt = photon[1] = 30 + event;
    lead.SetPt(pt);
    second.SetPt(pt / 2);
    kinematics.Fill();
    events.Fill();
  }
  events.AddFriend(&kinematics);
  file.Write();
}
