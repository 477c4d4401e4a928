package fedloc.example;

import android.Manifest;
import android.app.Activity;
import android.content.pm.PackageManager;
import android.os.Bundle;
import android.widget.TextView;
import fedloc.android.Fix;
import fedloc.android.Localizer;
import fedloc.android.Tracker;
import fedloc.android.WifiScanner;
import java.io.IOException;

/** Shows where the phone is, for as long as it is on the screen. */
public final class MainActivity extends Activity {
  private final Tracker tracker = new Tracker();
  private Localizer localizer;
  private WifiScanner scanner;
  private TextView view;

  @Override
  protected void onCreate(Bundle saved) {
    super.onCreate(saved);
    setContentView(view = new TextView(this));
    view.setFitsSystemWindows(true); // from API 35, the window extends under the status bar
    try {
      localizer = Localizer.fromAssets(getAssets());
      view.setText("Waiting for a scan. This needs the location permission, with location switched on.");
      String[] permissions = {Manifest.permission.ACCESS_FINE_LOCATION, Manifest.permission.ACCESS_COARSE_LOCATION};
      if (!mayScan()) requestPermissions(permissions, 0);
    } catch (IOException error) {
      view.setText(error.getMessage());
    }
  }

  @Override
  protected void onResume() {
    super.onResume();
    if (localizer != null && mayScan()) {
      scanner = new WifiScanner(this, (scan, timeS) -> show(tracker.update(localizer, scan, timeS)));
    }
  }

  @Override
  protected void onPause() {
    if (scanner != null) scanner.close();
    scanner = null;
    super.onPause();
  }

  @Override
  protected void onDestroy() {
    if (localizer != null) localizer.close();
    super.onDestroy();
  }

  private boolean mayScan() {
    return checkSelfPermission(Manifest.permission.ACCESS_FINE_LOCATION) == PackageManager.PERMISSION_GRANTED;
  }

  private void show(Fix fix) {
    String floor = fix.floorName != null ? fix.floorName : fix.floor != null ? "floor " + fix.floor : "";
    view.setText(fix.isKnown() ? (fix.room != null ? fix.room + "\n" : "") + floor : "Unknown: " + fix.reason);
  }
}
