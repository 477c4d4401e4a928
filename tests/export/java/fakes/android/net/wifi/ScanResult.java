package android.net.wifi;

public class ScanResult {
  @Deprecated public String SSID;
  public String BSSID;
  public int level;
  /** Microseconds since boot. */
  public long timestamp;
}
