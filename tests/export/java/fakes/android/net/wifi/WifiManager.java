package android.net.wifi;

import android.os.SystemClock;
import java.util.ArrayList;
import java.util.List;

public class WifiManager {
  public static final String SCAN_RESULTS_AVAILABLE_ACTION = "android.net.wifi.SCAN_RESULTS";
  public final List<ScanResult> results = new ArrayList<>();
  public final List<Long> askedMs = new ArrayList<>();

  @Deprecated public boolean startScan() { return askedMs.add(SystemClock.nowMs); }
  public List<ScanResult> getScanResults() { return results; }
}
